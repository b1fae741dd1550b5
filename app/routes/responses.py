import asyncio

from fastapi import APIRouter, Request, Response

from kvlens.app.answers import EventStream, json_response
from kvlens.app.responses_api.reply import Reply
from kvlens.app.responses_api.schemas import ResponsesBody
from kvlens.app.responses_api.to_chat import NAMES, chat_body
from kvlens.app.routes.chat import Chat
from kvlens.app.service import Call
from kvlens.app.translation import renaming

router = APIRouter(tags=["Inference"])


@router.post("/v1/responses")
async def create_response(body: ResponsesBody, http: Request) -> Response:
    """Reply to a conversation, in the form of OpenAI's Responses API. Nothing is stored."""
    with renaming(NAMES):
        as_chat = await asyncio.to_thread(chat_body, body)
        call = Call(http, as_chat)
        chat = await Chat.prepare(call, as_chat)
    call.id = call.id.replace(f"{chat.id_prefix}-", "resp_")  # LangChain goes by the prefix
    reply = Reply(call, body, as_chat)
    if body.stream:
        return EventStream(reply.events(chat.chunks()), named=True)
    return json_response(reply.whole(await chat.whole()))
