from tests.linalg.fused_checks import *  # noqa: F403
