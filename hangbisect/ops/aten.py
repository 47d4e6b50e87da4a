"""OLD PATH, kept until its importers have moved."""

from hangbisect.ops.definitions.aten import INPUTS_FILE, ITEM_BYTES, has_invented_inputs, tensor_tables
from hangbisect.ops.definitions.aten import OP as ATEN
from hangbisect.ops.shapes import dim_in, size_of

__all__ = ["ATEN", "INPUTS_FILE", "ITEM_BYTES", "dim_in", "has_invented_inputs", "size_of", "tensor_tables"]
