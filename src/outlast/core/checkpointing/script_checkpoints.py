"""The checkpoints that a plain script saves by itself, in ``--checkpoint-dir``.

Before each launch the folder is surveyed once for all ranks, and after a stop once more.
"""

from outlast.core.actions import ScriptCheckpointsVerified, VerifyScriptCheckpoints
from outlast.core.context import Context, JobResult
from outlast.protocol.records import ResumeChosen, Waiting
from outlast.protocol.values import ExitCode


class ScriptCheckpoints:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._asked: VerifyScriptCheckpoints | None = None
        self._answer: ScriptCheckpointsVerified | None = None
        self.verdict = ""  # On a stop's checkpoint, as a sentence.
        self.fruitless = False

    def on_surveyed(self, surveyed: ScriptCheckpointsVerified) -> None:
        if surveyed.survey is self._asked:
            self._answer = surveyed

    def may_launch(self) -> bool:
        """Chooses ``${checkpoint}``. Ends the job if starting would throw work away."""
        context = self._context
        if context.settings.checkpoint_dir is None:
            return True
        joins = [node.join for node in context.membership.nodes.values()][
            : context.settings.max_nodes
        ]
        workers = sum(join.workers for join in joins) if all(j.probed for j in joins) else None
        answer = self._consult(VerifyScriptCheckpoints("launch", context.min_workers, workers))
        if answer is None:
            return False
        self._asked = self._answer = None  # The next launch chooses anew.
        for reason in answer.passed_over:
            context.log(Waiting(f"WARNING: passing over {reason}"))
        for text in answer.warnings:
            context.warn(text)
        if answer.problem is not None:
            context.end(JobResult(ExitCode.FAILED, answer.problem))
            return False
        context.checkpoint = answer.checkpoint
        if context.settings.passes_checkpoint:
            context.log(ResumeChosen(answer.checkpoint, context.settings.checkpoint_dir))
        return True

    def may_close(self) -> bool:
        """Once no worker is left. After a stop, waits for the verdict on what they saved."""
        context = self._context
        stopped = context.ending_is(ExitCode.STOPPED) and context.generation >= 0
        if context.settings.checkpoint_dir is None or not stopped:
            return True
        answer = self._consult(VerifyScriptCheckpoints("stop"))
        if answer is not None and answer.problem is not None:
            self.verdict = f"WARNING: {answer.problem}"
        elif answer is not None:
            self.verdict = f"The new checkpoint {answer.checkpoint} verifies"
        self.fruitless = answer is not None and answer.fruitless
        return answer is not None

    def _consult(self, survey: VerifyScriptCheckpoints) -> ScriptCheckpointsVerified | None:
        if self._asked != survey:
            self._asked, self._answer = survey, None
            self._context.actions.append(survey)
        return self._answer
