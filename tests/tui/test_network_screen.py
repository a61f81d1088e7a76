from msgspec.structs import replace

from mltop.model.link import LinkTrouble, LinkUser
from mltop.model.nccl import Ras, RasCommunicator, RasRank
from tests.tui.scripted import SLOW_RANK, demo, using


def with_link(number, **changes):
    links = list(demo()[-1].links)
    links[number] = replace(links[number], **changes)
    return replace(demo()[-1], links=tuple(links), findings=())


async def test_it_opens_on_the_link_in_trouble_and_the_overview_names_it():
    trouble = LinkTrouble(kind="flapping", severity="critical", summary="It went down 3 times.")
    async with using(snapshots=[with_link(7, troubles=(trouble,))]) as user:
        assert "mlx5_7:1: It went down 3 times." in user.text
        await user.press("N")
        assert user.selected.startswith("mlx5_7:1") and "flapping" in user.selected
        assert "! It went down 3 times." in user.text


async def test_enter_on_a_link_of_the_overview_leads_to_all_about_it():
    async with using() as user:
        await user.press("4", "down", "down", "enter", "enter")
        assert "Link mlx5_2:1" in user.text and "2, on the same PCIe switch" in user.text
        await user.press("escape", "down")
        assert user.selected.startswith("mlx5_3:1")


async def test_from_a_process_it_opens_on_that_rank_and_enter_attaches_to_another():
    async with using(160, 50) as user:
        await user.press("enter", "N")
        assert f"PID {SLOW_RANK} rank 3" in user.text
        await user.press("down", "enter")
        assert f"› {SLOW_RANK + 1}" in user.lines[0]


async def test_a_shared_port_is_not_shown_as_the_jobs_traffic():
    job = demo()[-1].jobs[0]
    shared = replace(job, rdma_tx_bytes_per_s=None, rdma_rx_bytes_per_s=None, rdma_detail="It shares mlx5_0:1.")
    async with using(160, 50, [replace(demo()[-1], jobs=(shared,))]) as user:
        await user.press("N")
        assert "see ports" in user.text and "It shares mlx5_0:1." in user.text


async def test_a_missing_rank_is_a_notice_and_comes_first():
    ranks = RasRank(rank=0, state="ok", counts={"AllReduce": 4}), RasRank(rank=9, state="dead", host="192.0.2.8", pid=7)
    ras = Ras(state="ok", age_s=3, communicators=(RasCommunicator(id="0xa", ranks=ranks, missing_count=1),))
    jobs = (replace(demo()[-1].jobs[0], ras=ras),)
    async with using(snapshots=[replace(demo()[-1], jobs=jobs, findings=())]) as user:
        assert "NCCL: rank 9 (PID 7 on 192.0.2.8): No answer." in user.text
        await user.press("N", "4")
        assert user.place("dead")[1] < user.place("AllReduce 4")[1]


async def test_foreign_names_stay_text_and_an_empty_machine_says_why():
    odd = with_link(0, name="[/b]\x1b[2J", users=(LinkUser(pid=1, name="\x1b]0;x\x07"),))
    async with using(160, 50, [odd]) as user:
        await user.press("N")
        assert "[/b]" in user.selected and all(line.isprintable() for line in user.lines)
        await user.next_second(links=(), jobs=(), processes=())
        for key, reason in (("3", "No network interface"), ("4", "No ML process is seen")):
            await user.press(key)
            assert reason in user.text
        await user.press("escape")
        assert "No network interface is visible." in user.text and "No ML process is seen" in user.text


async def test_a_small_screen_shows_a_ranks_own_groups_and_five_shows_the_jobs():
    async with using() as user:
        await user.press("enter", "N")
        assert "Collectives of 48214 rank 3" in user.text and "1-15/2" in user.text and "0-14/2" not in user.text
        await user.press("home", "5")
        assert "8 data x 2 tensor" in user.text and "0-14/2" in user.text and user.text.count("train.py:144") == 1
