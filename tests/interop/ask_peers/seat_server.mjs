// A server on the TypeScript SDK 2.x. `book` reserves a seat in its first round, and then asks.
// Each seat adds a line to the file that the first argument names.
import { appendFileSync } from "node:fs";
import { createRequire } from "node:module";

const require = createRequire(import.meta.url); // Unlike `import`, it follows NODE_PATH.
const { McpServer, acceptedContent, inputRequired } = require("@modelcontextprotocol/server");
const { serveStdio } = require("@modelcontextprotocol/server/stdio");

const requestedSchema = { type: "object", properties: { sure: { type: "boolean" } } };

function book({ mcpReq }) {
  if (acceptedContent(mcpReq.inputResponses, "consent")?.sure) {
    return { content: [{ type: "text", text: "Booked" }] };
  }
  appendFileSync(process.argv[2], "reserved\n");
  const consent = inputRequired.elicit({ message: "Book this seat?", requestedSchema });
  return inputRequired({ inputRequests: { consent } });
}

serveStdio(() => {
  const server = new McpServer({ name: "box office", version: "1" });
  server.registerTool("book", {}, book);
  return server;
});
