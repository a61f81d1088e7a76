"""What to do about the fault of a hang."""

from mltop.diagnosis.hangs.roots import Fault

_BY_CAUSE = {
    "absent": "Find out what keeps that rank from its next collective: its log may say.",
    "left_loop": (
        "The ranks have taken unequal numbers of steps: one has fewer batches, or a `break` or `continue` hit it "
        "alone. Give each as many batches, as DistributedSampler does, and have all agree on such a decision with an "
        "all_reduce. Under DDP, `with model.join():` also allows unequal inputs."
    ),
    "operation": (
        "All ranks of a group must call the same collectives in the same order. Look for a condition on the rank or "
        "on its data, around that line or just before it, by which it calls one more or skips one."
    ),
    "size": "All ranks must pass the same shape. Pad the tensors to one size, or exchange their sizes first.",
    "dtype": "All ranks must pass the same type. Cast the tensor before the call, as with `.float()`.",
    "order": "Ranks that share several groups must use them in the same order. Reorder those calls.",
    "transport": (
        "The ranks agree, so suspect the hardware: a link, or a GPU that has not finished the kernels before it. Look "
        "for an Xid in dmesg on their hosts, and at NCCL's log. Then restart the job from its last checkpoint."
    ),
    "unseen": "Compare with the ranks that are not seen: one of them is absent, or has called something else.",
}
_UNPAIRED = (
    "Each send needs its recv, in the same order at both ends. Of two ranks that exchange, one must send first and the "
    "other receive first, or both use batch_isend_irecv."
)
_STATE_DICT = (
    "The state_dict of a sharded model is a collective. Call it on all ranks, and let only one write the file."
)
_BUFFERS = (
    "A forward pass through DDP broadcasts the model's buffers, so it is a collective. Where only some ranks evaluate, "
    "call `model.module` in its place."
)
_SKIPPED_MODULE = (
    "Each forward and backward pass of a sharded module is a collective, so all ranks must run the same modules. Look "
    "for a condition on the rank or on its data that skips or adds one, as an expert without tokens does."
)
_SKIPPED_GRADIENTS = (
    " Its all_reduce of gradients was due. DDP leaves that out after an unused parameter "
    "(find_unused_parameters=True allows those), under no_sync, and without backward."
)
_BARRIER = " If that barrier follows the loop, the ranks have taken unequal numbers of steps."


def advise(fault: Fault) -> str:
    advice, first = _BY_CAUSE[fault.cause], fault.sides[0].call
    if fault.cause not in ("operation", "order"):
        return advice
    suspects = [side.call.kind for side in (fault.sides[:1] if fault.odd else fault.sides)]
    if any(each.issuer == "state_dict" for each in suspects):
        return _STATE_DICT
    if any((each.issuer, each.name) == ("DDP", "broadcast") for each in suspects):
        return _BUFFERS
    if fault.cause == "order":
        return advice
    if first.peer is not None:
        return _UNPAIRED
    if {kind.issuer for side in fault.sides for kind in (side.call.kind, side.call.usual) if kind} <= {"FSDP", "ZeRO"}:
        return _SKIPPED_MODULE
    if first.kind.name == "barrier":
        return advice + _BARRIER
    is_due = first.usual and (first.usual.issuer, first.usual.carries) == ("DDP", "gradients")
    return advice + _SKIPPED_GRADIENTS if is_due and first.surprise == 2 else advice
