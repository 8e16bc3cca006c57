"""The checkpoints that a plain script saves by itself, in ``--checkpoint-dir``.

Before each launch the folder is verified once for all ranks, and after a stop once more.
"""

from outlast.core.actions import ScriptCheckpointsVerified, VerifyScriptCheckpoints
from outlast.core.context import Context
from outlast.protocol.records import ResumeChosen, Waiting


class ScriptCheckpoints:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._asked: VerifyScriptCheckpoints | None = None
        self._answer: ScriptCheckpointsVerified | None = None
        self.verdict = ""  # On a stop's checkpoint, as a sentence.
        self.nothing_saved = False
        self.chosen: str | None = None  # What ${checkpoint} stands for in the next launch.

    def on_verified(self, answer: ScriptCheckpointsVerified) -> None:
        if answer.request is self._asked:
            self._answer = answer

    def may_launch(self) -> bool:
        """Chooses ``${checkpoint}``. Ends the job if starting would throw work away."""
        context = self._context
        if context.settings.checkpoint_dir is None:
            return True
        nodes = list(context.membership.nodes.values())[: context.settings.max_nodes]
        joins = [node.join for node in nodes]
        workers = (
            sum(join.workers for join in joins) if all(j.sends_heartbeats for j in joins) else None
        )
        answer = self._verify(VerifyScriptCheckpoints("launch", context.min_workers, workers))
        if answer is None:
            return False
        self._asked = self._answer = None  # The next launch chooses anew.
        for reason in answer.passed_over:
            context.log(Waiting(f"WARNING: passing over {reason}"))
        for text in answer.warnings:
            context.warn(text)
        if answer.problem is not None:
            context.outcome.fail(answer.problem)
            return False
        self.chosen = answer.checkpoint
        if context.settings.passes_checkpoint:
            context.log(ResumeChosen(answer.checkpoint, context.settings.checkpoint_dir))
        return True

    def may_close(self) -> bool:
        """Once no worker is left. After a stop, waits for the verdict on what they saved."""
        context = self._context
        stopped = context.outcome.stopped and context.generation >= 0
        if context.settings.checkpoint_dir is None or not stopped:
            return True
        answer = self._verify(VerifyScriptCheckpoints("stop"))
        if answer is not None and answer.problem is not None:
            self.verdict = f"WARNING: {answer.problem}"
        elif answer is not None:
            self.verdict = f"The new checkpoint {answer.checkpoint} verifies"
        self.nothing_saved = answer is not None and answer.nothing_saved
        return answer is not None

    def _verify(self, request: VerifyScriptCheckpoints) -> ScriptCheckpointsVerified | None:
        if self._asked != request:
            self._asked, self._answer = request, None
            self._context.actions.append(request)
        return self._answer
