import pytest
from real_server import real_server
from workspaces import agent, lines, logged, make_workspace

from agent.proposers.chat import Chat

pytestmark = pytest.mark.real_model


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with real_server(tmp_path_factory.mktemp("server")) as url_and_model:
        yield url_and_model


@pytest.mark.parametrize("stream", [False, True])
def test_a_real_model_answers_and_is_cut_off_at_the_token_limit(server, stream, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    url, model = server
    chat = Chat(model, url, {"max_tokens": 32, "stream": stream})
    completion = chat.complete(["Write a long essay on how a GPU works."])
    assert completion.text.strip()
    assert "token limit" in completion.problem
    assert completion.input_tokens > 0
    assert completion.output_tokens == 32


def test_the_loop_runs_on_a_real_model(server, tmp_path):
    """This model can't write Triton, so what is tested is the protocol and the repair path."""
    url, model = server
    root = make_workspace(tmp_path / "acme").root
    (root / "pyproject.toml").write_text("[tool.agent]\nrequest = { max_tokens = 120 }\n")
    agent(root, "iterate", "--op", "twice", "--model", model, "--base-url", url, "--iters", "2")
    first, second = (each for each in logged(root) if each["author"] == f"model:{model}")
    assert first["verdict"] == second["verdict"] == "FAILED"
    (record,) = lines(agent(root, "show", "--op", "twice", "--json"))
    assert record["reply"] and record["tokens"]["output"] and first["reason"] in record["prompt"]
