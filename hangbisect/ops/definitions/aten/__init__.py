"""The `aten` op: any op that a trace recorded, replayed on generated or saved tensors."""

from hangbisect.model.case import ARGUMENT_NAMES
from hangbisect.ops.definitions.aten import replay_script
from hangbisect.ops.definitions.aten.aten_families import choosing_case, family
from hangbisect.ops.definitions.aten.from_call import as_aten
from hangbisect.ops.definitions.aten.replay_script import (
    INPUTS_FILE,
    ITEM_BYTES,
    has_invented_inputs,
    tensor_tables,
)
from hangbisect.ops.spec import Op

__all__ = ["INPUTS_FILE", "ITEM_BYTES", "OP", "as_aten", "has_invented_inputs", "tensor_tables"]

OP = Op(
    replay_script.NAME,
    summary="An op that a trace recorded.",
    example="",
    usage="",
    shapes=(),
    choices=(replay_script.LAYOUT,),  # only a case with a strided tensor has it
    recorded=("target", "args", "kwargs", "error", "floors", "as_saved", ARGUMENT_NAMES),
    body=replay_script.body,
    memory=replay_script.memory,
    objection=replay_script.objection,
    family=family,
    choosing_case=choosing_case,
)
