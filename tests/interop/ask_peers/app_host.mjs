// A chat product with MCP Apps and no forms: the official client and `AppBridge`, for esbuild to bundle.
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import {
  AppBridge, getToolUiResourceUri, PostMessageTransport, RESOURCE_MIME_TYPE,
} from "@modelcontextprotocol/ext-apps/app-bridge";

// What the specification allows a view that declares nothing.
const POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:";
const info = { name: "chat", version: "1" };
const extensions = { "io.modelcontextprotocol/ui": { mimeTypes: [RESOURCE_MIME_TYPE] } };
const client = new Client(info, { capabilities: { extensions } });

globalThis.host = {
  opened: [],
  connect: url => client.connect(new StreamableHTTPClientTransport(new URL(url))),

  /** Call a tool for the model, show its view if it has one, and return what the model sees. */
  async call([name, args]) {
    const uri = getToolUiResourceUri((await client.listTools()).tools.find(tool => tool.name === name));
    const result = await client.callTool({ name, arguments: args });
    if (uri) await this.show((await client.readResource({ uri })).contents[0].text, args, result);
    return result.content[0].text;
  },

  async show(html, args, result) {
    const frame = document.createElement("iframe");
    frame.sandbox = "allow-scripts";
    frame.style.cssText = "width: 100%; border: 0";
    document.body.replaceChildren(frame);
    const bridge = this.bridge = new AppBridge(client, info, { openLinks: {}, serverTools: {} }, {
      hostContext: { theme: "light" },
    });
    bridge.onsizechange = ({ height }) => { frame.style.height = `${height}px`; };
    bridge.onopenlink = async ({ url }) => { this.opened.push(url); return {}; };
    bridge.oninitialized = () => { bridge.sendToolInput({ arguments: args }); bridge.sendToolResult(result); };
    await bridge.connect(new PostMessageTransport(frame.contentWindow, frame.contentWindow));
    frame.srcdoc = html.replace("<meta", `<meta http-equiv="Content-Security-Policy" content="${POLICY}"><meta`);
  },

  setTheme(theme) {
    document.documentElement.style.colorScheme = theme;
    this.bridge.setHostContext({ theme });
  },
};
