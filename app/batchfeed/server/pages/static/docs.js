// Starts Swagger UI. The description needs a token, so it is fetched here, where the status page's prompt is at hand.

import { SERVER, read } from "./api.js";
import { currentToken } from "./token.js";

// Swagger UI sanitises the markup that it makes. This policy makes no scripts, so the browser still refuses those.
window.trustedTypes?.createPolicy("default", { createHTML: (markup) => markup });

const main = document.querySelector("main");
try {
  const spec = await read("/openapi.json");
  spec.servers = [{ url: SERVER }];
  const ui = SwaggerUIBundle({
    spec,
    domNode: main,
    deepLinking: true,
    validatorUrl: null,
    onComplete: () => currentToken() && ui.preauthorizeApiKey("token", currentToken()),
  });
} catch (problem) {
  main.textContent = problem.message;
}
