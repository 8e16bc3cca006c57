"""Acts on the checksums of audited micro-batches: vouches, warns, or names a faulty worker."""

from collections.abc import Sequence
from dataclasses import dataclass

from outlast.errors import OutlastError, StateError
from outlast.protocol.audits import FaultyWorker, Vouched
from outlast.protocol.messages import InitGroup, Warn
from outlast.protocol.values import StateVersion
from outlast.wording import count, name_ranks
from outlast.worker.elastic_client import ElasticClient
from outlast.worker.invariant import verdicts
from outlast.worker.invariant.reports import Report
from outlast.worker.invariant.verdicts import Result

PROBATION_STEPS = 16  # After one error, each of this many steps is audited.
_TELL_AGAIN_S = 1.0
_CAUSES = (
    "A micro-batch must depend only on its samples, the State and the global random generators:"
    " look for a generator or a counter of the script's own, a use of the rank, or a kernel that is"
    " not deterministic"
)


@dataclass(slots=True)
class Soundness:
    """What audits have shown of this process. It lasts through regroups."""

    alone: bool  # There is no coordinator, as under plain ``python``.
    errors: int = 0
    sound_at: int | None = None  # The last step after which it was shown to be sound.


class Auditor:
    """Serves one generation. All ranks give it the same reports, and so act alike."""

    def __init__(self, client: ElasticClient, spec: InitGroup, soundness: Soundness) -> None:
        self._client, self._spec, self._soundness = client, spec, soundness
        if soundness.sound_at is not None:  # The run may have gone back.
            soundness.sound_at = min(soundness.sound_at, spec.step)
        self._results: list[Result] = []  # Of the attempts at this pass.
        self._doubted_until = 0
        self._audited: int | None = None  # The last commit, if this step has had an audit.

    @property
    def errors(self) -> int:
        return self._soundness.errors

    @property
    def sound_at(self) -> int | None:
        return self._soundness.sound_at

    def is_doubtful(self, step: int) -> bool:
        return step < self._doubted_until

    def hear(self, reports: Sequence[Report], step: int) -> list[int]:
        """Returns the micro-batches to compute again, or none if this attempt's gradient stands.

        ``step`` is the last commit. It raises if a fault lasts.
        """
        new = [Result(r, *pair) for r, report in enumerate(reports) for pair in report.checksums]
        first_attempt = not self._results
        self._results += new
        if first_attempt and (disputed := verdicts.disputed(new)):
            return disputed
        verdict = verdicts.judge(self._results, [report.errors for report in reports])
        if verdict.faulty or verdict.undecided:
            self._give_up(verdict, reports, step)
        if verdicts.disputed(new):  # One worker erred in the first attempt, and another in this.
            return verdicts.disputed(self._results)
        self._results = []
        if verdict.errors:
            self._doubt(verdict, step)
        self._audited = step
        return []

    def end_step(self) -> None:
        """Vouches only now, since a fault may show in just one of a step's passes."""
        step, self._audited = self._audited, None
        if step is not None and not self.is_doubtful(step):
            self._soundness.sound_at = step
            if self._spec.rank == 0:
                self._client.send(Vouched(self._version(step)))

    def _doubt(self, verdict: verdicts.Verdict, step: int) -> None:
        self._soundness.errors += verdict.errors.get(self._spec.rank, 0)
        self._doubted_until = step + 1 + PROBATION_STEPS
        if self._spec.rank == 0:
            self._client.send(
                Warn(
                    f"{name_ranks(verdict.errors)} computed a wrong gradient in step {step + 1},"
                    " and the right one when asked again. The step was made again, and the next"
                    f" {PROBATION_STEPS} are all checked"
                )
            )

    def _give_up(self, verdict: verdicts.Verdict, reports: Sequence[Report], step: int) -> None:
        spec, soundness, client = self._spec, self._soundness, self._client
        if verdict.faulty:
            rank = verdict.faulty[0]
            times = count(verdict.errors[rank], "time")
            reason = f"it computed a wrong gradient {times} in step {step + 1}"
            reason += ", and once before" * (verdict.errors[rank] < verdicts.FAULTY_FROM_ERRORS)
        else:
            rank = None
            reason = (
                f"a micro-batch of step {step + 1} gave other gradients when it was computed again"
                f" on {name_ranks(verdict.undecided)}, and nothing shows which is right. Either a"
                f" machine is faulty, or the script does not repeat itself. {_CAUSES}"
            )
            if step == 0:  # Nothing has been trained that could be wrong.
                raise StateError(reason)
        if soundness.alone:
            raise OutlastError(reason if rank is None else f"this machine is faulty: {reason}")
        # The rank that speaks may have joined after the faulty one had begun to err.
        sound_at = min(spec.step if each.sound_at is None else each.sound_at for each in reports)
        message = FaultyWorker(rank, reason, self._version(sound_at))
        speaker = min(set(range(spec.world_size)) - set(verdict.faulty), default=0)
        while True:  # The coordinator may be changing, so it is told until it ends the generation.
            if spec.rank == speaker:
                client.send(message)
            client.await_unless_broken(spec, lambda: False, _TELL_AGAIN_S)

    def _version(self, step: int) -> StateVersion:
        return StateVersion(self._spec.term, self._spec.generation, step)
