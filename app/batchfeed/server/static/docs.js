// The API's page, made from /openapi.json.

import { read, send } from "./api.js";
import { byId, el, showProblem, table } from "./dom.js";

const SHOWN_CHARACTERS = 100000;
let schemas = {};

// Descriptions mark code with backticks.
const prose = (text = "") => text.split("`").map((part, index) => (index % 2 ? el("code", part) : part));
const nameOf = (schema) => schema.$ref.split("/").pop();
const joined = (parts, between) => parts.flatMap((part, index) => (index ? [between, part] : [part]));

function typeOf(schema) {
  if (schema.$ref) return el("a", { href: `#${nameOf(schema)}` }, nameOf(schema));
  const choices = schema.anyOf ?? schema.oneOf;
  if (choices) return joined(choices.map(typeOf), " | ");
  const values = schema.enum ?? ("const" in schema && [schema.const]);
  if (values) return values.map((value) => JSON.stringify(value)).join(" | ");
  if (schema.type === "array") return ["[", schema.prefixItems ? joined(schema.prefixItems.map(typeOf), ", ") : typeOf(schema.items ?? {}), "]"];
  if (typeof schema.additionalProperties === "object") return ["{name: ", typeOf(schema.additionalProperties), "}"];
  return schema.format === "binary" ? "bytes" : (schema.type ?? "any");
}

function meaning(description, schema, required) {
  const usual = String(schema.default ?? "") !== "" && ` Default: ${JSON.stringify(schema.default)}.`;
  return [required && el("b", "Required. "), prose(description), usual && el("span.faint", usual)];
}

const contents = (content = {}) =>
  Object.entries(content).map(([media, { schema }]) => el("div", el("span.type", typeOf(schema)), el("span.faint", ` ${media}`)));

async function attempt(method, path, parameters, form) {
  const query = new URLSearchParams();
  for (const { name, in: where, schema } of parameters) {
    const value = form.querySelector(`[data-name="${name}"]`).value.trim();
    if (where === "path") path = path.replace(`{${name}}`, encodeURIComponent(value));
    else if (value) for (const each of schema.type === "array" ? value.split(/\s+/) : [value]) query.append(name, each);
  }
  const target = query.size ? `${path}?${query}` : path;
  const body = form.querySelector("textarea")?.value || undefined;
  const response = await send(target, { method, body, headers: body && { "content-type": "application/json" } });
  return `${method} ${target}\n${response.status} ${response.statusText}\n\n${(await response.text()).slice(0, SHOWN_CHARACTERS)}`;
}

function operation(method, path, { summary, description, parameters, requestBody, responses, security }) {
  const input = (each) =>
    el("input", { "data-name": each.name, "aria-label": each.name, required: each.required ? "" : null, pattern: each.in === "path" ? "[A-Za-z0-9].*" : null });
  const rows = parameters.map((each) => [
    el("code", each.name),
    el("span.type", typeOf(each.schema)),
    meaning(each.description, each.schema, each.required),
    input(each),
  ]);
  const bodySchema = requestBody?.content["application/json"]?.schema;
  const example = bodySchema?.$ref && schemas[nameOf(bodySchema)].examples?.[0];
  const roles = (security ?? []).flatMap((choice) => choice.token ?? []);
  const [answer, button] = [el("pre.answer", { hidden: "" }), el("button.primary", "Send")];
  const form = el(
    "form",
    description && el("p", prose(description)),
    el("p.faint", roles.length ? `A token needs the role ${roles.join(" or ")}.` : "It needs no token."),
    table(["Parameter", "Type", "Meaning", "Value"], rows),
    requestBody && [
      el("h3", "Body"),
      contents(requestBody.content),
      el("textarea", { rows: 6, "aria-label": "Body", spellcheck: "false" }, example ? JSON.stringify(example) : ""),
    ],
    table(["Status", "Answer"], Object.entries(responses).map(([status, each]) => [status, each.content ? contents(each.content) : each.description])),
    button,
    answer,
  );
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    [answer.hidden, answer.textContent, button.disabled] = [false, "Waiting for the answer…", true];
    answer.textContent = await attempt(method, path, parameters, form).catch(() => "The server does not answer.");
    button.disabled = false;
  });
  const heading = el("summary", el(`b.method.${method}`, method), el("span.path", path), el("span.faint", summary));
  return el("details", heading, form);
}

function model(name, schema) {
  const rows = Object.entries(schema.properties ?? {}).map(([field, each]) => [
    el("code", field),
    el("span.type", typeOf(each)),
    meaning(each.description, each, false),
  ]);
  const fields = rows.length ? table(["Field", "Type", "Meaning"], rows) : el("span.type", typeOf(schema));
  const about = el("span.faint", prose(schema.description?.split("\n\n")[0]));
  return el("details", { id: name }, el("summary", el("span.path", name), about), el("div", fields));
}

function openLinked() {
  const target = byId(location.hash.slice(1));
  target?.setAttribute("open", "");
  target?.scrollIntoView();
}

try {
  const { info, paths, components } = await read("/openapi.json");
  schemas = components.schemas;
  const groups = {};
  for (const [path, methods] of Object.entries(paths)) {
    for (const [method, each] of Object.entries(methods)) (groups[each.tags[0]] ??= []).push(operation(method.toUpperCase(), path, each));
  }
  groups.documents = Object.entries(schemas).map(([name, schema]) => model(name, schema));
  byId("version").textContent = info.version;
  byId("routes").append(
    el("h1", "HTTP API"),
    el("p.faint", `${info.description} Requests sent from here are real.`),
    ...Object.entries(groups).map(([tag, entries]) => el("section", el("h2", tag), el("div.card", entries))),
  );
  addEventListener("hashchange", openLinked);
  openLinked();
} catch (problem) {
  showProblem(problem.message);
}
