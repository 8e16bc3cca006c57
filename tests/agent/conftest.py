import sys

import pytest

IMPATIENT = """
import sys
from outlast.agent.logs import logger
from outlast.agent.workers import child
from outlast.cli.main import main
logger.STALL_TIMEOUT_S = child.EXIT_GRACE_S = 1
sys.exit(main())
"""


@pytest.fixture
def impatient():
    """The ``outlast`` command, with shorter waits for a stalled console and for descendants."""
    return [sys.executable, "-c", IMPATIENT]
