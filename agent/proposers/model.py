"""A language model as the proposer."""

from pathlib import Path

from agent.prompt import prompts, starting_point
from agent.proposers.base import Context, Proposal, from_reply
from agent.proposers.chat import Chat
from agent.record import Tokens
from agent.reply import MAX_REPLY_BYTES


class Model:
    def __init__(self, name: str, chat: Chat, templates: list[Path]) -> None:
        self.author, self.chat, self.templates = (
            f"model:{Path(name).name if name.startswith('/') else name}",
            chat,
            templates,
        )

    def propose(self, context: Context) -> list[Proposal]:
        completion = self.chat.complete(prompts(context, self.templates))
        text = completion.text.encode(errors="replace").decode()
        if completion.problem:
            proposal = Proposal(author=self.author, problem=completion.problem)
        else:
            proposal = from_reply(text, self.author)
        parent = starting_point(context)
        asked = {
            "prompt": completion.prompt,
            "reply": text[:MAX_REPLY_BYTES],
            "tokens": Tokens(input=completion.input_tokens, output=completion.output_tokens),
            "parent": parent and parent.iter,
        }
        return [proposal.model_copy(update=asked)]
