"""A stand-in for a language model, behind the APIs of Gemini, OpenAI and Anthropic.

It deletes a note, does what each tool result tells it to, and at last repeats the outcome.
"""

import json
import re

from aiohttp import web

TPS = {"workspaceUri": "file:///work/notes", "title": "TPS report"}
USERS_ANSWER = {"note_id": "note-14", "confirm": True}


class MockModel:
    """`heard` has each tool result that the agent passed on."""

    def __init__(self):
        self.heard = []
        self.app = web.Application(client_max_size=1 << 24)
        self.app.router.add_post("/v1beta/models/{call}", self._gemini)
        self.app.router.add_post("/v1/chat/completions", self._openai)
        self.app.router.add_post("/v1/responses", self._responses)
        self.app.router.add_post("/v1/messages", self._anthropic)

    def decide(self, tools, results):
        """Words, or a tool's name and arguments. Agents put a prefix of their own before each name."""

        def named(name):
            return next((tool for tool in tools if tool.endswith(name)), None)

        if not named("notes_delete"):
            return "Notes"  # Agents also ask for a conversation's title.
        if not results:
            return named("notes_delete"), TPS
        self.heard.append(last := results[-1])
        if question := re.search(r'eragate_answer with the id \\*"([\w-]+)', last):
            return named("eragate_answer"), {"id": question[1], "action": "accept", "content": USERS_ANSWER}
        return (named("notes_delete"), TPS) if "again with the same arguments" in last else last

    async def _gemini(self, request):
        body = await request.json()
        tools = [each["name"] for group in body.get("tools", []) for each in group["functionDeclarations"]]
        parts = [part for turn in body["contents"] for part in turn["parts"]]
        results = [json.dumps(part["functionResponse"]) for part in parts if "functionResponse" in part]
        match self.decide(tools, results):
            case (name, arguments):
                part = {"functionCall": {"name": name, "args": arguments}}
            case words:
                part = {"text": words}
        return stream(
            {"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}
        )

    async def _openai(self, request):
        body = await request.json()
        tools = [each["function"]["name"] for each in body.get("tools", [])]
        results = [message["content"] for message in body["messages"] if message["role"] == "tool"]
        match self.decide(tools, results):
            case (name, arguments):
                function = {"name": name, "arguments": json.dumps(arguments)}
                call = {"index": 0, "id": f"call-{len(results)}", "type": "function", "function": function}
                choice = {"delta": {"tool_calls": [call]}, "finish_reason": "tool_calls"}
            case words:
                choice = {"delta": {"content": words}, "finish_reason": "stop"}
        return stream({"choices": [{"index": 0, **choice}]})

    async def _responses(self, request):
        body = await request.json()
        groups = {it["name"]: group.get("name") for group in body["tools"] for it in group.get("tools", [])}
        results = [
            json.dumps(it["output"]) for it in body["input"] if it.get("type") == "function_call_output"
        ]
        match self.decide(groups, results):
            case (name, arguments):
                item = {"type": "function_call", "namespace": groups[name], "name": name}
                item |= {"call_id": f"call-{len(results)}", "arguments": json.dumps(arguments)}
            case words:
                content = [{"type": "output_text", "text": words}]
                item = {"type": "message", "role": "assistant", "content": content}
        done = {"type": "response.completed", "response": {"id": "one"}}
        return stream({"type": "response.output_item.done", "item": item}, done)

    async def _anthropic(self, request):
        body = await request.json()
        blocks = [it for turn in body["messages"] for it in turn["content"] if isinstance(it, dict)]
        results = [json.dumps(it["content"]) for it in blocks if it["type"] == "tool_result"]
        match self.decide([each["name"] for each in body.get("tools", [])], results):
            case (name, arguments):
                block = {"type": "tool_use", "id": f"call-{len(results)}", "name": name, "input": {}}
                delta, reason = (
                    {"type": "input_json_delta", "partial_json": json.dumps(arguments)},
                    "tool_use",
                )
            case words:
                block = {"type": "text", "text": ""}
                delta, reason = {"type": "text_delta", "text": words}, "end_turn"
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {
            "id": f"message-{len(results)}",
            "role": "assistant",
            "model": body["model"],
            "content": [],
        }
        return stream(
            {"type": "message_start", "message": message | {"usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage},
            {"type": "message_stop"},
        )


def stream(*events):
    names = [f"event: {event['type']}\n" if "type" in event else "" for event in events]
    body = "".join(f"{name}data: {json.dumps(event)}\n\n" for name, event in zip(names, events, strict=True))
    return web.Response(text=body, content_type="text/event-stream")
