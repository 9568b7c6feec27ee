"""One model behind an OpenAI-compatible endpoint.

The SDK carries the requests. Retrying is done here, because the SDK gives up on a long Retry-After and takes any
HTTP 200 for a completion. Bodies are read as plain JSON, because servers differ in what they leave out.
"""

import base64
import json
import math
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import openai

from agent.proposers.completion import Completion
from evaluator import InputError, MachineError

MAX_ATTEMPTS = 5  # for a server that fails; a rate limit is bounded by MAX_WAIT_S alone
MAX_WAIT_S = 3600  # all the waiting for one prompt
_MAX_BACKOFF_S = 60
_TIMEOUT = openai.Timeout(1800, connect=10)  # a reasoning model is silent for many minutes
_DEFAULT_URL = "https://api.openai.com/v1"

_TOO_LONG = re.compile(
    r"context[ _](length|size|window|limit)|maximum model length|max_model_len|reduce the length"
    r"|(prompt|input) is too long|request too large|exceeds the maximum number of tokens",
    re.IGNORECASE,
)
_NO_CREDIT = re.compile(r"insufficient[ _](quota|balance|credits)|credit balance is too low", re.IGNORECASE)
_CHECK_SERVER = "check the server and --base-url, then run again"
_ADD_CREDIT = "add credit to the account, or use another key"
_FIXES = {
    401: "set OPENAI_API_KEY to a key that this server accepts",
    402: _ADD_CREDIT,
    403: "check that the key in OPENAI_API_KEY may use this model",
    404: "check --model and --base-url (most base URLs end in /v1)",
}
_CUT_OFF = "the reply was cut off at the token limit; raise max_tokens, or ask for a shorter reply"
_BAD_ENDINGS = {
    "length": _CUT_OFF,
    "max_tokens": _CUT_OFF,
    "model_length": _CUT_OFF,
    "content_filter": "the server's content filter stopped the reply",
    "abort": "the server aborted the reply",
    "error": "the server failed part-way through the reply",
}


class _Failure(Exception):
    """A request that brought no completion. The message is the server's own, and may hold secrets."""

    def __init__(self, message: str, status: int | None = None, kind: str = "", wait_s: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.wait_s = wait_s
        self.no_credit = bool(_NO_CREDIT.search(f"{kind} {message}"))
        self.too_long = status == 413 or (status not in _FIXES and bool(_TOO_LONG.search(f"{kind} {message}")))

    @property
    def fix(self) -> str | None:
        """What the user has to change, or None where another attempt may succeed."""
        if self.no_credit:
            return _ADD_CREDIT
        if self.status is None or self.status >= 500 or self.status in (408, 409, 429):
            return None
        return _FIXES.get(self.status, "check --model, --base-url and the request parameters that you set")


class Chat:
    """Sends a prompt and returns the reply. Of the optional request parameters, only `parameters` are sent."""

    def __init__(
        self,
        model: str,
        base_url: str | None = None,
        parameters: Mapping[str, Any] | None = None,
        notify: Callable[[str], None] = lambda line: None,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        base_url = base_url or os.environ.get("OPENAI_BASE_URL")
        key = _api_key(required=not base_url)
        url = (base_url or _DEFAULT_URL).strip()
        self.model = model
        self._parameters = _request_parameters(parameters or {})
        self._notify = notify
        self._sleep = sleep
        self._server = _public_url(url)
        self._secrets = _secrets(key, url)
        address, _, query = url.partition("?")
        self._client = openai.OpenAI(
            api_key=key or "none",  # the SDK refuses an empty key, and a server that needs none ignores this one
            base_url=address,
            default_query=dict(parse_qsl(query)),  # left in the URL, it would end up before the request's path
            max_retries=0,
            timeout=_TIMEOUT,
        )

    def complete(self, prompts: Iterable[str]) -> Completion:
        """Answer the first of `prompts`, ever shorter versions of one prompt, that fits the model's context."""
        said = ""
        for prompt in prompts:
            if said:
                self._notify("the prompt is too long for the model; trying a shorter one")
            try:
                return self._complete_with_retries(prompt)
            except _Failure as failure:
                said = self._quote(str(failure))
        raise MachineError(
            f"even the shortest prompt is too long for {self.model} ({said}); "
            "use a model with a longer context, raise the server's context size, or lower max_tokens"
        )

    def _complete_with_retries(self, prompt: str) -> Completion:
        """Lets a _Failure through only when the prompt is too long."""
        failures = rate_limits = 0
        waited_s = 0.0
        while True:
            try:
                return self._request(prompt)
            except _Failure as error:
                if error.too_long:
                    raise
                failure = error
            # Raising outside the handler keeps the server's unredacted words out of the traceback.
            limited = failure.status == 429
            rate_limits += limited
            failures += not limited
            if failure.fix:
                raise self._error("refused the request", failure, failure.fix)
            if failures == MAX_ATTEMPTS:
                raise self._error(f"failed {failures} times", failure, _CHECK_SERVER)
            wait_s = max(1, failure.wait_s or min(2 ** (failures + rate_limits), _MAX_BACKOFF_S))
            waited_s += wait_s
            if waited_s > MAX_WAIT_S:
                raise self._error(f"needs a wait of over {MAX_WAIT_S} s", failure, "run again later")
            cause = "rate limited" if limited else f"the server failed ({self._quote(str(failure))})"
            self._notify(f"{cause}; waiting {wait_s:.0f} s")
            self._sleep(wait_s)

    def _request(self, prompt: str) -> Completion:
        create = self._client.chat.completions.with_raw_response.create
        request: dict[str, Any] = {"model": self.model, "messages": [{"role": "user", "content": prompt}]}
        try:
            if self._parameters.get("stream"):
                response = create(**request, stream=True, extra_body=self._parameters)
                answer = _read_stream(response.parse(to=openai.Stream[object]))
            else:
                answer = _read_body(create(**request, extra_body=self._parameters).text)
        except openai.APIStatusError as error:
            raise _server_failure(error.body, error.status_code, _retry_after(error.response.headers)) from None
        except openai.APIConnectionError as error:
            raise _Failure(f"no answer: {error.__cause__ or error}") from None
        except openai.APIError as error:  # an error event in a stream
            raise _server_failure(error.body) from None
        return self._completion(prompt, answer)

    def _completion(self, prompt: str, answer: "_Answer") -> Completion:
        text = answer.text
        for secret in self._secrets:
            if len(secret) >= 16:  # a shorter one, such as the placeholder EMPTY, could be a word of the code
                text = text.replace(secret, "***")
        problem = f"the model refused: {self._quote(answer.refusal)}" if answer.refusal else answer.problem
        return Completion(prompt, text, problem, answer.tokens("prompt_tokens"), answer.tokens("completion_tokens"))

    def _error(self, what: str, failure: _Failure, fix: str) -> MachineError:
        return MachineError(f"{self.model} at {self._server} {what} ({self._quote(str(failure))}); {fix}")

    def _quote(self, text: str) -> str:
        """The server's words on one short line, without secrets."""
        for secret in self._secrets:
            text = re.sub(re.escape(secret) if len(secret) >= 8 else rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        line = " ".join("".join(char if char.isprintable() else " " for char in text).split())
        return line if len(line) <= 400 else f"{line[:400]}..."


def _api_key(required: bool) -> str:
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    if required and not key:
        raise InputError(
            "no API key: set OPENAI_API_KEY, or name a server that needs none with --base-url or OPENAI_BASE_URL"
        )
    if not (key.isascii() and key.isprintable()):
        raise InputError("OPENAI_API_KEY holds a character that no key has; copy the key again")
    return key


def _request_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    if reserved := sorted(parameters.keys() & {"model", "messages"}):
        raise InputError(f"`{reserved[0]}` can't be set as a request parameter; remove it")
    try:
        json.dumps(dict(parameters), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"a request parameter can't be sent as JSON ({error}); change its value") from None
    return dict(parameters)


def _public_url(url: str) -> str:
    """The URL without its credentials and query, for messages."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        valid = False
    if not valid:
        raise InputError("the base URL is not an http or https URL; write it like http://localhost:8000/v1")
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _secrets(key: str, url: str) -> list[str]:
    """Every spelling in which a server could echo our credentials, longest first."""
    parts = urlsplit(url)
    user, password = parts.username or "", parts.password or ""
    found = {key, user, password, unquote(user), unquote(password), parts.query}
    found.update(value for _, value in parse_qsl(parts.query))
    found.update(line.partition(":")[2].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines())
    if user or password:
        found.add(base64.b64encode(unquote(f"{user}:{password}").encode()).decode())
    return sorted(found - {""}, key=len, reverse=True)


@dataclass
class _Answer:
    """The first choice of a response, gathered from one body or from a stream's chunks."""

    streamed: bool
    text: str = ""
    refusal: str = ""
    finish_reason: str = ""
    usage: object = None

    def add(self, choice: object, part: str) -> None:
        message = _field(choice, part)
        self.text += _text(_field(message, "content"))
        self.refusal += _text(_field(message, "refusal"))
        self.finish_reason = _text(_field(choice, "finish_reason")) or self.finish_reason

    def tokens(self, name: str) -> int | None:
        count = _field(self.usage, name)
        return count if isinstance(count, int) else None

    @property
    def problem(self) -> str | None:
        if self.finish_reason in _BAD_ENDINGS:
            return _BAD_ENDINGS[self.finish_reason]
        if self.streamed and not self.finish_reason:
            return "the stream ended without a finish reason, so the reply may be cut off"
        return None if self.text.strip() else "the reply is empty"


def _read_body(text: str) -> _Answer:
    try:
        body = json.loads(text)
    except (ValueError, RecursionError):
        raise _Failure(f"the answer is not JSON: {text}") from None
    choices = _choices(body)
    if not choices or not isinstance(_field(choices[0], "message"), dict):
        raise _server_failure(_field(body, "error") or body)
    answer = _Answer(streamed=False, usage=_field(body, "usage"))
    answer.add(choices[0], "message")
    return answer


def _read_stream(stream: openai.Stream[object]) -> _Answer:
    answer = _Answer(streamed=True)
    try:
        with stream:
            for chunk in stream:
                answer.usage = _field(chunk, "usage") or answer.usage
                for choice in _choices(chunk):
                    if not _field(choice, "index"):
                        answer.add(choice, "delta")
    except openai.APIConnectionError:
        if not answer.text:  # otherwise what came is paid for, and its missing finish reason marks it
            raise
    except (ValueError, RecursionError):
        raise _Failure("an event in the stream is not JSON") from None
    if not (answer.text or answer.refusal or answer.finish_reason):
        raise _Failure("the stream held no reply")
    return answer


def _field(value: object, name: str) -> object:
    return value.get(name) if isinstance(value, dict) else None


def _choices(body: object) -> list[object]:
    choices = _field(body, "choices")
    return choices if isinstance(choices, list) else []


def _text(content: object) -> str:
    """Content is a string, null, or a list of typed parts."""
    if isinstance(content, list):
        return "".join(_text(_field(part, "text")) for part in content)
    # JSON can carry a lone surrogate, which could not be written to a record.
    return content.encode(errors="replace").decode() if isinstance(content, str) else ""


def _server_failure(error: object, status: int | None = None, wait_s: float | None = None) -> _Failure:
    message = str(_field(error, "message") or _field(error, "detail") or error or "no explanation")
    code = _field(error, "code")
    if status is None and isinstance(code, int) and code >= 400:  # a gateway reports the status inside an HTTP 200
        status = code
    prefix = f"HTTP {status}" if status else "not a completion"
    return _Failure(f"{prefix}: {message}", status, f"{code} {_field(error, 'type')}", wait_s)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", headers.get(name, "")):
            return float(headers[name]) * unit_s
    try:
        when = parsedate_to_datetime(headers.get("retry-after", ""))
    except (ValueError, OverflowError):
        return None
    return math.ceil((when.replace(tzinfo=when.tzinfo or UTC) - datetime.now(UTC)).total_seconds())
