"""Old names, until their last users have moved."""

from ..common.identity import home_pattern as home_pattern
from ..common.identity import without_identity as without_identity
from ..common.torch_version import torch_versions as torch_versions
