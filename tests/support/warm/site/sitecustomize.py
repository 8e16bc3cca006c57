"""Python imports this at startup, in a template and in the agent of a warm launch."""

import handover

handover.play_role()
