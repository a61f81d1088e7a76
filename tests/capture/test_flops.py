"""Against `torch.utils.flop_counter`, on real profiles of the CPU, and on synthetic traces for CUDA's ops."""

import pytest

from mltop.feeds.capture.local import read_file
from tests import needs
from tests.capture.synthetic import SyntheticTrace

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture(scope="module")
def torch():
    needs.package("torch")
    import torch.utils.flop_counter

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, they spin waiting for each other
    yield torch
    torch.set_num_threads(threads)


@pytest.fixture
def profiled(torch, tmp_path):
    def profile(work):
        with torch.autograd.profiler.profile(use_kineto=True, record_shapes=True) as profiler:
            work()
        profiler.export_chrome_trace(str(tmp_path / "trace.json"))
        summary = read_file(tmp_path / "trace.json")
        assert summary.ops, summary.detail
        return summary.roofline

    return profile


@pytest.fixture
def counted(torch):
    """It has no formula of its own for the CPU's flash attention."""
    formulas, aten = torch.utils.flop_counter, torch.ops.aten
    attention = {
        aten._scaled_dot_product_flash_attention_for_cpu: lambda *shapes, **_: formulas.sdpa_flop_count(*shapes[:3]),
        aten._scaled_dot_product_flash_attention_for_cpu_backward: (
            lambda *shapes, **_: formulas.sdpa_backward_flop_count(*shapes[:4])
        ),
    }

    def count(work):
        with formulas.FlopCounterMode(display=False, custom_mapping=attention) as counter:
            work()
        return counter.get_total_flops()

    return count


def with_backward(torch, function, *shapes, frozen=(), **options):
    tensors = [torch.ones(shape, requires_grad=place not in frozen) for place, shape in enumerate(shapes)]
    return lambda: function(*tensors, **options).sum().backward()


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("mm", [(3, 5), (5, 7)]),
        ("addmm", [(7,), (3, 5), (5, 7)]),
        ("bmm", [(2, 30, 50), (2, 50, 70)]),
        ("baddbmm", [(2, 3, 7), (2, 3, 5), (2, 5, 7)]),
        ("matmul", [(4, 2, 3, 5), (2, 5, 7)]),
    ],
)
def test_matmuls(torch, profiled, counted, name, shapes):
    work = with_backward(torch, getattr(torch, name), *shapes)
    assert profiled(work).flops == counted(work)


@pytest.mark.parametrize("frozen", [(), (0,), (1,)], ids=["both", "weight", "image"])
@pytest.mark.parametrize(
    ("name", "image", "weight", "options"),
    [
        ("conv1d", (2, 3, 17), (4, 3, 5), {"stride": 3, "padding": 2}),
        ("conv2d", (3, 9, 11), (4, 3, 3, 2), {}),
        ("conv2d", (2, 3, 12, 13), (4, 3, 3, 2), {"stride": (2, 3), "padding": (1, 0), "dilation": (2, 1)}),
        ("conv2d", (2, 3, 9, 8), (4, 3, 3, 4), {"padding": "same"}),
        ("conv3d", (1, 2, 5, 6, 7), (3, 2, 2, 3, 1), {"stride": 2}),
        ("conv_transpose1d", (2, 3, 7), (3, 4, 3), {"stride": 2}),
        ("conv_transpose2d", (2, 3, 5, 6), (3, 4, 3, 2), {"stride": 2, "output_padding": 1, "dilation": 2}),
        ("conv_transpose3d", (1, 2, 3, 4, 5), (2, 3, 2, 2, 3), {"padding": 1}),
    ],
)
def test_convolutions(torch, profiled, counted, name, image, weight, options, frozen):
    work = with_backward(torch, getattr(torch, name), image, weight, frozen=frozen, **options)
    assert profiled(work).flops == counted(work)


@pytest.mark.parametrize(("name", "weight"), [("conv2d", (8, 3, 3, 3)), ("conv_transpose2d", (6, 4, 3, 3))])
def test_each_gradient_of_a_grouped_convolution_costs_what_its_forward_pass_does(
    torch, profiled, counted, name, weight
):
    """FlopCounterMode ignores the groups in the weight's gradient."""
    convolve, image = getattr(torch, name), (2, 6, 7, 7)
    forward = counted(lambda: convolve(torch.ones(image), torch.ones(weight), groups=2))
    assert profiled(with_backward(torch, convolve, image, weight, groups=2)).flops == 3 * forward


@pytest.mark.parametrize(
    ("value_depth", "options", "kind"),
    [(8, {}, "attention"), (8, {"is_causal": True}, "attention"), (4, {}, "matmul")],
)
def test_attention(torch, profiled, counted, value_depth, options, kind):
    shapes = (2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, value_depth)
    work = with_backward(torch, torch.nn.functional.scaled_dot_product_attention, *shapes, **options)
    roofline = profiled(work)
    assert (roofline.flops, {point.kind for point in roofline.points}) == (counted(work), {kind})


def test_under_autocast_an_op_is_counted_once_in_the_type_that_it_ran_in(torch, profiled, counted):
    def work():
        with torch.autocast("cpu", torch.bfloat16):
            torch.mm(torch.ones(3, 5), torch.ones(5, 7))
            torch.conv2d(torch.ones(1, 2, 5, 5), torch.ones(3, 2, 2, 2))

    roofline = profiled(work)
    assert (roofline.flops, {point.dtype for point in roofline.points}) == (counted(work), {"bfloat16"})


@pytest.mark.parametrize(
    ("name", "weight", "options"),
    [
        ("conv2d", (8, 3, 3, 2), {"stride": 2, "padding": 1, "groups": 2}),
        ("conv_transpose2d", (6, 4, 3, 2), {"stride": 3, "padding": 1, "output_padding": 2, "groups": 2}),
    ],
)
def test_the_bytes_are_those_of_the_real_tensors(torch, profiled, name, weight, options):
    tensors = [torch.ones(2, 6, 7, 9), torch.ones(weight)]
    (point,) = profiled(lambda: tensors.append(getattr(torch, name)(*tensors, **options))).points
    assert point.moved_bytes == sum(each.nbytes for each in tensors)


def test_a_sparse_matrix_is_not_counted_as_if_it_were_dense(torch, profiled):
    sparse, dense = torch.eye(50).to_sparse(), torch.ones(50, 4)
    assert profiled(lambda: torch.sparse.mm(sparse, dense)) is None


def synthetic_flops(name, *inputs, **options):
    trace = SyntheticTrace()
    trace.kernel("kernel", 20, 5, trace.launch(trace.op(name, 0, 10, *inputs, **options), 1))
    return trace.summary().ops[0].flops


@pytest.mark.parametrize("ending", ["", "_backward"])
@pytest.mark.parametrize("variant", ["flash", "efficient", "cudnn"])
def test_cudas_attention_in_the_order_of_pytorchs_own_signatures(torch, variant, ending):
    name = f"_scaled_dot_product_{variant}_attention{ending}"
    op, gradient = getattr(torch.ops.aten, name), (2, 4, 5, 16)
    known = {"query": (2, 4, 5, 8), "key": (2, 4, 7, 8), "value": (2, 4, 7, 16)}
    known |= {"grad_out": gradient, "grad_out_": gradient}
    inputs = [known.get(argument.name, "") for argument in op.default._schema.arguments]
    assert synthetic_flops(f"aten::{name}", *inputs) == torch.utils.flop_counter.flop_registry[op](*inputs)


def test_flash_attn_has_its_heads_after_its_tokens_and_may_share_keys_between_them():
    query, key, product = (2, 5, 4, 8), (2, 7, 1, 8), 2 * (2 * 4) * 5 * 7 * 8
    assert synthetic_flops("flash_attn::_flash_attn_forward", query, key, key) == 2 * product
    assert synthetic_flops("flash_attn::_flash_attn_backward", query, query, key, key) == 5 * product


def test_a_product_in_float8_is_counted():
    assert synthetic_flops("aten::_scaled_mm", (16, 32), (32, 64), (), (), dtype="c10::Float8_e4m3fn") == 2**16


@pytest.mark.parametrize(
    "call",
    [
        ("aten::mm", (2, 3), (4, 5)),
        ("aten::mm", (2, -3), (-3, 5)),
        ("aten::mm", (2**39, 2**39), (2**39, 2**39)),
        ("aten::bmm", (), ()),
        ("aten::convolution", (1, 2, 5, 5), (3, 2, 2, 2), *[""] * 7),
    ],
)
def test_an_op_whose_arguments_are_missing_or_impossible_has_unknown_flops(call):
    assert synthetic_flops(*call) is None
