"""An inference server on each screen: the demo's, and a real llama.cpp."""

import re

import pytest
from msgspec.structs import replace

from mltop.model.serving import EngineLoop, Serving
from mltop.model.snapshot import Remote
from mltop.outputs.text.once import draw_once
from mltop.views.lines import text_of
from tests.outputs import made
from tests.recordings import record
from tests.running import MLTOP
from tests.serving import llama
from tests.tui.cluster import operating
from tests.tui.scripted import demo, using
from tests.tui.test_replay import replaying

OFF = Serving(engine="vllm")
BUSY = made.serving(output_tokens_per_s=1234, requests_waiting=17)
NO_KEY = Serving(engine="vllm", state="denied", detail="Its metrics need a key. Put it in MLTOP_SERVER_KEY.")


def serving(figures, loop=None):
    """The demo's last moment, with only its server, and these figures."""
    last = demo()[-1]
    processes = (
        replace(each, serving=each.serving and figures, engine_loop=loop if each.role == "engine" else None)
        for each in last.processes
        if each.server
    )
    return replace(last, processes=tuple(processes), findings=())


def words(text):
    return " ".join(re.sub("[│╭╮╰╯─]", " ", text).split())


def test_the_figures_of_the_demo_agree_with_one_another():
    (load,) = (each.serving for each in demo()[-1].processes if each.serving)
    assert [each.role for each in serving(OFF).processes] == ["frontend", "engine", "worker", "worker"]
    recent = [each.serving.requests_running for moment in demo()[-10:] for each in moment.processes if each.serving]
    assert load.output_tokens_per_s == pytest.approx(sum(recent) / 10 / load.between_tokens_s, rel=0.15)
    assert load.queue_s < load.first_token_s < 1


async def test_a_crowded_overview_has_a_row_for_the_server_which_opens_its_engine():
    async with using() as user:
        await user.press("end")
        assert re.match(r"▸ server .* \d+ tok/s", user.selected)
        await user.see("VLLM::EngineCore", "enter")
        assert re.search(r"vLLM +\d+ running +\d+ waiting +\d+ tok/s", user.text)


@pytest.mark.parametrize("size", [(80, 24), (200, 50)])
async def test_its_figures_stand_on_the_overview_and_the_process_screen(size):
    async with using(*size, [serving(BUSY)]) as user:
        assert "8 running 17 waiting 1,234 tok/s" in words(user.text)
        assert "server metrics" not in user.text
        await user.see("20.0 ms between tokens", "enter")
        assert "first token 200 ms" in user.text
        assert "s/step" not in user.text
        await user.press("S")
        assert "--max-num-seqs 8. Requests that run at once" in words(user.text)


@pytest.mark.parametrize("keys", [(), ("enter",)])
async def test_the_key_is_offered_and_asks_first(keys):
    async with using(snapshots=[serving(OFF)]) as user:
        await user.see("press s to read its metrics", *keys)
        assert "tok/s" not in user.text
        await user.press("s")
        assert "This talks to the job" in user.text
        await user.press("escape")
        assert not user.feed.servers
        await user.press("s")
        await user.see("within a few seconds", "y")
        assert user.feed.servers == {52310}


async def test_readonly_refuses_the_key():
    async with using(snapshots=[serving(OFF)], readonly=True) as user:
        assert "--server-metrics reads its metrics" in user.text
        assert "s server metrics" not in user.text
        await user.see("--readonly", "s")
        await user.press("y")
        assert not user.feed.servers


async def test_a_replay_says_that_they_were_not_recorded(tmp_path):
    async with replaying(record(tmp_path / "run", [serving(OFF)])) as user:
        await user.see("its metrics were not recorded")
        assert "s server metrics" not in user.text
        await user.press("s")
        assert "This talks to the job" not in user.text


async def test_a_gap_has_its_cause_and_remedy():
    assert NO_KEY.detail in "\n".join(map(text_of, draw_once(serving(NO_KEY), 80, attached=False)))
    async with using(snapshots=[serving(NO_KEY)]) as user:
        assert "metrics denied Enter shows why" in words(user.text)
        await user.see(NO_KEY.detail, "enter")


async def test_without_metrics_the_scheduler_gives_the_requests():
    loop = EngineLoop(requests_running=3, requests_waiting=5, unchanged_s=40)
    async with using(120, snapshots=[serving(OFF, loop)]) as user:
        assert "no token for 40s 3 running 5 waiting" in words(user.text)


async def test_the_cluster_screen_has_each_hosts_server():
    def host(name, figures):
        snapshot = serving(figures)
        processes = tuple(replace(each, job=name) for each in snapshot.processes)
        remote = Remote(round=1, host_count=2)
        return replace(snapshot, host=replace(snapshot.host, name=name), remote=remote, processes=processes)

    async with operating((host("busy", BUSY), host("unread", OFF)), 160, 40) as user:
        rows = {line.lstrip("> ").split()[0]: line for line in user.panel("4 Hosts") if line}
        assert re.search(r" 8 +17 +1,234 ", rows["busy"])
        assert re.search(r" - +- +- ", rows["unread"])
        await user.see("press s to read its metrics", "down", "enter")
        await user.press("s")
        await user.see("within a few seconds", "y")
        assert [name for name, each in user.feed.hosts.items() if each.servers] == ["unread"]


@pytest.mark.live
def test_only_the_real_servers_that_the_user_names_are_asked(programs, tmp_path, terminal):
    named, chosen, other = (llama.start(programs, tmp_path, "--metrics", "--parallel", 2) for _ in range(3))
    tmux = terminal(160, 50)
    with llama.Load(chosen, clients=5, output_tokens=512):
        tmux.run(MLTOP, "--pid", named.pid, "--server-metrics", "--no-stacks")
        tmux.wait_for(r"llama\.cpp +0 running +0 waiting +0 tok/s")
        tmux.press("Escape", "/", *str(chosen.port), "Enter")
        tmux.wait_for("press s to read its metrics")
        tmux.press("s")
        tmux.wait_for(rf"metrics of llama\.cpp \(PID {chosen.pid}\)")
        tmux.press("y")
        tmux.wait_for(r"llama\.cpp +2 running +3 waiting +[1-9][\d,]* tok/s")
        tmux.press("Escape", "/", *str(other.port), "Enter")
        tmux.wait_for(rf"> +{other.pid} (.*\n)+.*press s to read its metrics")
