// Commands for this server, from a new queue to its first batch.

import { SERVER } from "./api.js";
import { el } from "./dom.js";
import { card } from "./parts.js";
import { currentToken } from "./token.js";

// A proxy's prefix may have characters that mean something to a shell.
const ADDRESS = SERVER.replace(/[^\w:/.%[\]-]/g, (character) => `%${character.charCodeAt(0).toString(16)}`);

function stepsIn(container) {
  const where = `--url '${ADDRESS}'${container ? ` --container ${container}` : ""}`;
  const queue = `bf.Client("${ADDRESS}").queue("example"${container ? `, container="${container}"` : ""})`;
  return [
    ["Create a queue", `batchfeed create example -c tokens:int32:-1 -c label:int64 ${where}`],
    [
      "Put two records in",
      `printf '%s\\n' '{"tokens": [5, 6, 7], "label": 1}' '{"tokens": [8], "label": 0}' | batchfeed put example ${where}`,
    ],
    ["Take them as a padded batch", `python -c 'import batchfeed as bf; print(${queue}.dequeue_many(2)["tokens"])'`],
  ];
}

const TOKEN_STEP = [
  "Give a token that may create, produce and consume",
  "read -rs BATCHFEED_TOKEN && export BATCHFEED_TOKEN",
];

export function guide({ containers, allowed_containers: allowed }) {
  const commands = stepsIn(allowed && !allowed.includes("default") && allowed[0]);
  const steps = (currentToken() ? [TOKEN_STEP, ...commands] : commands).map(([title, command]) =>
    el(
      "li",
      el("div.spread", title, el("button", { type: "button", "data-action": "copy" }, "Copy")),
      el("pre", command),
    ),
  );
  return card("empty", containers.length ? "Get started" : "No queues yet", el("ol", steps));
}

// A page that is neither local nor under TLS has no clipboard, and can only select the command.
export function copy(button) {
  const command = button.closest("li").querySelector("pre");
  getSelection().selectAllChildren(command);
  navigator.clipboard?.writeText(command.textContent);
}
