"""The commands of a golden trace. Each ``do_`` method of ``Trace`` is one.

Nodes are named by letters, and node ``a`` leads. Worker ``b1`` has local rank 1 on node ``b``.
Where a command takes workers, ``b`` means those of that node, ``a0,b1`` both, and ``all`` all.
After a command's own arguments, ``name=value`` sets a field of its message, ``name.part=value``
sets a field of that field, and a bare ``name`` sets it to true.

Nothing happens by itself: time passes only in ``wait``, and requests stay open until ``answer``.
"""

import ast
import inspect
import itertools
import shlex
from dataclasses import dataclass, field

import msgspec
from core.trace_output import lines_of
from msgspec.structs import replace

from outlast.core import actions as a
from outlast.core.checkpointing.catalog import Catalog
from outlast.core.job import Job
from outlast.protocol import agent_messages as am
from outlast.protocol import audits, records
from outlast.protocol import messages as m
from outlast.protocol import report_messages as r
from outlast.protocol.decisions import Decision
from outlast.protocol.entries import CatalogEntry, Rewind, ValidationTask, checkpoint_name
from outlast.protocol.health import CheckResult, QuarantineEntry, Readmission, Strike
from outlast.protocol.values import ExceptionInfo, ExitStatus, FileSum, Settings, StateVersion


@dataclass
class Worker:
    id: str
    node: str
    local_rank: int
    rank: int
    group: tuple[int, int] | None = None  # The term and generation in which it last trained.
    world_size: int = 0
    step: int = 0
    stepped: bool = False
    quiesced: m.Quiesced | None = None
    error: ExceptionInfo | None = None
    passed: r.BarrierPassed | None = None

    @property
    def name(self):
        return f"{self.node}{self.local_rank}"

    @property
    def version(self):
        return self.group and StateVersion(*self.group, self.step)


@dataclass
class Node:
    """What an agent remembers when it joins again."""

    failover: am.FailoverState = field(default_factory=am.FailoverState)
    parts: dict = field(default_factory=dict)  # By version, then by part: the number of parts.
    kept: list[StateVersion] = field(default_factory=list)


class Trace:
    def run(self, line):
        """Returns the lines of the response."""
        self.output = []
        for command in line.removeprefix("given ").split("; "):
            verb, *words = shlex.split(command)
            method = getattr(self, f"do_{verb}")
            parameters = inspect.signature(method).parameters.values()
            own = sum(p.kind is p.POSITIONAL_ONLY for p in parameters)
            method(*words[:own], **_fields(words[own:]))
        return [] if line.startswith("given ") else self.output

    # The job.

    def do_job(self, kind, /, nodes=1, **settings):
        """Begins a plain, reporting or elastic job. ``nodes`` is a number, or ``MIN:MAX``.

        So that time can pass quietly, an elastic job saves by steps, and snapshots have no copies,
        unless it is told otherwise.
        """
        least, _, most = str(nodes).partition(":")
        defaults = {"min_nodes": int(least), "max_nodes": int(most or least), "snapshot_copies": 0}
        if kind == "elastic":
            defaults |= {"checkpoint_every": {"steps": 1000}, "snapshot_every": {"steps": 100}}
        self.kind, self.settings = kind, _build(Settings, **defaults | settings)
        self.now, self.term, self.job, self.sample = 0.0, 0, None, None
        self.nodes, self.workers, self.names, self.catalog = {}, {}, {}, {}
        self.shown, self.traits, self.requests = [], {}, []
        self.decisions, self.undone, self.abandoned = [], {}, []  # As the journal has them.
        self.quarantine, self.strikes = {}, []
        self.hang_lessons = None
        self.serials = itertools.count(1)

    def do_stored(self, step, /, **fields):
        """Before any node joins: an earlier run has left this checkpoint."""
        name, kind = checkpoint_name(int(step)), "state" if self.kind == "elastic" else "files"
        entry = name, int(step), "earlier", f"checkpoints/{name}"
        self.catalog[name] = _build(CatalogEntry, *entry, **{"kind": kind} | fields)

    def do_takeover(self, node, succession, /):
        """The coordinator is gone, after a ``crash`` or a ``handover``, and ``node`` leads.

        Nodes have yet to join it. Their agents have ended all workers but elastic ones.
        """
        self.term, self.requests = self.term + 1, []
        if self.kind != "elastic":
            self.workers.clear()
        self.job = Job(
            self.settings,
            Catalog(self.catalog.values(), self.undone.values(), self.abandoned),
            run_id="run",
            term=self.term,
            own_node=node,
            succession=succession,
            now=self.now,
            decisions=self.decisions,
            quarantine=self.quarantine.values(),
            strikes=self.strikes,
            hang_lessons=self.hang_lessons,
        )

    def do_wait(self, seconds, /):
        """The core gets a tick only when its deadline comes."""
        until = self.now + float(seconds)
        while (deadline := self.job.deadline) is not None and deadline <= until + 1e-9:
            self.now = deadline
            self.handle(a.Tick(), prefix=f"at {deadline:g} s: ")
        self.now = max(self.now, until)

    def do_sleep(self, seconds, /):
        """The coordinator is suspended."""
        self.now += float(seconds)
        self.handle(a.Slept(float(seconds)))

    def do_stop(self, *, kill=False):
        """Somebody runs ``outlast stop``."""
        self.handle(a.StopAsked("SIGTERM", "login", kill))

    def do_event(self, kind, /, **fields):
        """Any other event of ``core.actions``."""
        self.handle(getattr(a, kind)(**fields))

    def do_show(self, kinds, /):
        self.shown += kinds.split(",")

    def do_status(self):
        """Shows what the event log last said that the job was doing."""
        waiting = self.sample.waiting_for and f", waiting for {self.sample.waiting_for}"
        self.output.append(f"status: {self.sample.activity}{waiting}")

    def do_risk(self):
        """Shows what the event log last said that a failure would cost."""
        self.output.append(
            "steps at risk: {} for a worker, {} for a node".format(*self.sample.steps_at_risk)
        )

    # Nodes.

    def do_join(self, names, /, workers=1, **fields):
        """A node that has joined before brings its surviving workers and its snapshot."""
        if self.job is None:
            self.do_takeover("a", "none")
        for name in names.split(","):
            node = self.nodes.setdefault(name, Node())
            survivors = [
                am.Survivor(
                    w.id, w.local_rank, w.rank, bool(w.group and not w.quiesced), w.quiesced
                )
                for w in self.workers.values()
                if w.node == name
            ]
            found = [(version, node.parts.get(version)) for version in node.kept]
            held = [am.HeldSnapshot(v, list(p), max(p.values())) for v, p in found if p]
            address = f"192.0.2.{ord(name) - ord('a') + 1}"
            join = am.Join(name, address, workers, 29500, survivors=survivors, held=held)
            join = replace(join, failover=node.failover, declared=self.kind == "elastic")
            self.receive(name, replace(join, reporting=self.kind == "reporting", **fields))

    def do_lose(self, name, /, *, alive=False):
        """The node falls silent. If it is ``alive``, it is only cut off."""
        if not alive:
            self.do_crash(name)
        self.handle(a.NodeLost(name, "it fell silent"))

    def do_crash(self, name, /):
        """The node is gone, and the coordinator has not noticed."""
        del self.nodes[name]
        self.workers = {key: w for key, w in self.workers.items() if w.node != name}

    def do_drain(self, name, /, signal="SIGTERM", **fields):
        self.receive(name, am.Drain(signal, **fields))

    def do_checked(self, names, check, /, **fields):
        """A health check that nobody has asked for has ended."""
        for name in names.split(","):
            self.receive(name, am.Checked(CheckResult(check, **fields)))

    def do_readmit(self, name, /):
        """Somebody runs ``outlast readmit``."""
        (entry,) = (each for each in self.quarantine.values() if each.name == name)
        self.handle(a.ReadmissionAsked(entry.id))

    def do_cramp(self, names, /, step=None):
        """The nodes have no buffer for a save: the one that was asked for, or that of ``step``."""
        asked = [r.version for _, _, r in self.requests if isinstance(r, m.StageSnapshot)]
        version = asked[0] if asked else StateVersion(*self.select(names)[0].group, step)
        for name, kept in [(name, self.nodes[name].kept) for name in names.split(",")]:
            self.receive(name, am.RoomNeeded(version, kept))

    def do_short(self, name, /, *, parts):
        """The node needs the memory of these parts, in each snapshot that it keeps."""
        held = [am.HeldSnapshot(version, parts, 0) for version in self.nodes[name].kept]
        self.receive(name, am.MemoryShort("only 1 MiB was left", held))

    def do_starve(self, name, /, *, save_fits=True):
        """The node's memory is about to run out."""
        self.receive(name, am.MemoryLow(200 * 2**20, 8 * 2**30, save_fits))

    def do_feed(self, name, /):
        self.receive(name, am.MemoryRecovered())

    def do_disk(self, left, /, checkpoint=0, **fields):
        """The run's disk of 1000 MiB is measured. The sizes are in MiB."""
        self.handle(a.DiskMeasured(int(left) << 20, 1000 << 20, checkpoint << 20, **fields))

    # Any worker.

    def do_exit(self, who, how, /, **fields):
        """``how`` is an exit code or a signal."""
        for worker in self.select(who):
            del self.workers[worker.id]
            known = {"exit_code": int(how)} if how.isdigit() else {"signal": how}
            known["step"] = worker.step if worker.group and self.kind == "elastic" else None
            status = ExitStatus(**known | {"error": worker.error} | fields)
            self.receive(worker.node, am.Exited(worker.id, status))

    def do_raise(self, who, text, /, **fields):
        """An exception carries the worker out of its script. It has yet to exit."""
        for worker in self.select(who):
            worker.error = _build(ExceptionInfo, text, f"Traceback: {text}", **fields)
            self.report(worker, m.WorkerRaised(worker.error))

    def do_heartbeat(self, who, /, **fields):
        for worker in self.select(who):
            known = {"step": worker.step, "generation": worker.group[1] if worker.group else -1}
            self.report(worker, _build(m.Heartbeat, **known | fields))

    def do_stall(self, seconds, who, finding, /, *, peers="step", **fields):
        """For that long these workers stand still, and their agents' examinations find ``finding``.

        ``fields`` go into their heartbeats. The others wait, at the place ``peers``. It ends early
        at a kill.
        """
        still, until = self.select(who), self.now + float(seconds)
        common = {"training": True} if self.kind == "reporting" else {}
        due = {}  # When each examination ends.
        while self.now < until and not any(getattr(x[2], "kill", 0) for x in self.requests):
            for worker in self.select("all"):
                if worker not in still:
                    self.do_heartbeat(
                        worker.name, **common, waiting=True, whereabouts={"place": peers}
                    )
                elif finding != "stopped":
                    self.do_heartbeat(worker.name, **common | fields)
            for request in [each for each in self.requests if isinstance(each[2], am.Examine)]:
                node, worker, examine = request
                if self.now >= due.setdefault(worker.id, self.now + examine.seconds):
                    self.requests.remove(request)
                    del due[worker.id]
                    found = am.Examined(worker.id, finding if worker in still else "idle")
                    self.handle(a.Received(node, found), prefix=f"at {self.now:g} s: ")
                    if any(isinstance(x[2], am.Examine) and x[1] is worker for x in self.requests):
                        due[worker.id] = self.now + examine.seconds
            self.do_wait(1)

    def do_send(self, who, kind, /, **fields):
        """Any other message of a worker."""
        for worker in self.select(who):
            self.report(worker, _build(getattr(m, kind, None) or getattr(r, kind), **fields))

    def do_decide(self, who, step, action, cause, /, **fields):
        """The worker's guard has decided about a bad step."""
        for worker in self.select(who):
            self.report(worker, m.Decided(Decision(int(step), action, cause, **fields)))

    # Workers of an elastic job.

    def do_state(self, **traits):
        """These fields of ``Quiesced`` hold for all workers from now on.

        With ``shards``, the state is divided, and ranks hold the shards in turn.
        """
        self.traits = traits

    def do_train(self, names, step, /, **fields):
        """Shorthand: the nodes join, form a group with its first snapshot, and reach ``step``."""
        self.do_join(names, **fields)
        if not self.workers:
            self.do_wait(self.settings.last_call_s)
        self.do_ready("all")
        if not self.catalog:
            self.do_stage("all")
        self.do_step("all", step)

    def do_ready(self, who, /):
        """A new worker reaches its ``@elastic`` function."""
        for worker in self.select(who):
            own_group = self.traits.get("own_group", False)
            worker.quiesced = m.Quiesced("start", pristine=True, own_group=own_group)
            self.report(worker, worker.quiesced)

    def do_step(self, who, step, /):
        """The worker has committed ``step``."""
        for worker in self.select(who):
            first, worker.stepped, worker.step = not worker.stepped, True, int(step)
            if first:
                self.report(worker, m.Stepped(worker.group[1], worker.step))
            self.do_heartbeat(worker.name)

    def do_quiesce(self, who, cause, /, *, whole=True, **fields):
        """The worker leaves its group. Its state is not ``whole`` in the midst of an update."""
        for worker in self.select(who):
            error = {"error": {"summary": "RuntimeError: a bad batch"}} if cause == "raised" else {}
            worker.quiesced = self.state_of(worker, cause, whole, **error | fields)
            self.report(worker, worker.quiesced)

    def do_vouch(self, who, step, /):
        """An audit has shown all workers to be sound."""
        for worker in self.select(who):
            self.report(worker, audits.Vouched(StateVersion(*worker.group, int(step))))

    def do_accuse(self, who, /, *, rank, sound_at):
        """An audit has caught that rank computing wrong results."""
        for worker in self.select(who):
            sound = StateVersion(*worker.group, sound_at)
            self.report(worker, audits.FaultyWorker(rank, "its checksums differ", sound))

    def do_pend(self, who, /):
        """The group has broken while the worker was in the barrier before its update."""
        for worker in self.select(who):
            self.report(worker, m.UpdatePending(worker.version))

    def do_know(self, who, /, generation=None):
        """The worker knows that its NCCL group is broken, and asks to abort it."""
        for worker in self.select(who):
            settled = worker.version
            settled = settled if generation is None else replace(settled, generation=generation)
            self.report(worker, m.AbortPending(settled))

    def do_stage(self, who, /, step=None, **fields):
        """The worker copies its part of its step into its agent's memory, unasked."""
        for worker in self.select(who):
            worker.step = step or worker.step
            self.stage(worker, worker.version, worker.rank, worker.world_size, **fields)

    def do_offer(self, who, /):
        """A framework's worker has raised, and offers its last commit unasked."""
        for worker in self.select(who):
            self.report(worker, m.StateOffered(self.state_of(worker, "interrupted")))

    def do_digests(self, who, /, **digests):
        for worker in self.select(who):
            self.report(worker, m.DigestsReported([(worker.version, digests)]))

    def do_revise(self, who, /, *, waits=False):
        """The code after a commit has changed the state that was saved at it."""
        for worker in self.select(who):
            self.report(worker, m.StateRevised(worker.version, waits))

    # Workers of a reporting job.

    def do_start(self, who, /):
        """The script begins to use ``outlast.train``, and asks for its checkpoint."""
        self.do_send(who, "Registered")
        self.do_send(who, "QueryCatalog", call=0, what="latest")

    def do_report(self, who, /, *, checkpoint=False, validate=False, placed=None, **fields):
        """The worker reaches ``report()``. ``checkpoint`` is the name of the one that it brings."""
        task = ValidationTask() if validate else None
        offer = r.RankCheckpoint(placed, task) if checkpoint else None
        for worker in self.select(who):
            self.report(worker, _build(r.BarrierReached, checkpoint or "", True, offer, **fields))

    def do_upload(self, who, /, *, file=None, size=1, **fields):
        """The worker's file is in the folder of its latest report."""
        for worker in self.select(who):
            known = {"step": worker.passed.step, "folder": worker.passed.folder}
            known["files"] = {file or f"rank{worker.rank}.pt": FileSum(size, [])}
            self.report(worker, r.UploadFinished(**known | fields))

    def do_save(self, name, /, **fields):
        """Shorthand: all workers report a checkpoint and upload it, and it is committed."""
        self.do_report("all", checkpoint=name, **fields)
        self.do_answer("Reserve")
        self.do_upload("all")
        self.do_answer("Scan,Commit")

    # Answers.

    def do_answer(self, kinds, /, *, by=None, oldest=False, **fields):
        """Answers open requests of these kinds, or ``all``, as a healthy job would.

        ``by`` names the workers or nodes that answer, and ``oldest`` answers only one request.
        Further fields go into the answers. With none, requests that follow are answered too.
        """
        answered = False
        while due := [each for each in self.requests if self.is_due(*each, kinds, by)]:
            for request in due[:1] if oldest else due:
                self.requests.remove(request)
                if self.is_due(*request, kinds, by):
                    self.answer(*request, fields)
            answered = True
            if oldest or fields:
                break
        assert answered, f"no request of {kinds} is open"

    def is_due(self, node, worker, request, kinds, by):
        alive = self.workers.get(worker.id) is worker if worker else node in {None, *self.nodes}
        named = by is None or bool({node, worker and worker.name} & set(by.split(",")))
        return alive and named and (kinds == "all" or type(request).__name__ in kinds.split(","))

    def answer(self, node, worker, request, fields):
        match request:
            case am.StopWorker(_, signal, grace_s) if signal or not grace_s:
                self.do_exit(worker.name, signal or "SIGKILL", provoked=True)
            case m.Release(code):
                self.do_exit(worker.name, str(int(code)))
            case am.DumpStack(_, kill):
                self.receive(node, am.StackDumped(worker.id, "File train.py, in step", kill))
                if kill:
                    self.do_exit(worker.name, "SIGKILL")
            case m.Interrupt() if not worker.quiesced:
                self.do_quiesce(worker.name, "interrupted", **fields)
            case m.ProposeStep(_, proposal):
                self.report(worker, m.StepHeld(proposal, worker.step))
            case m.QueryState():
                self.report(worker, m.StateOffered(self.state_of(worker, "planned", **fields)))
            case m.StageSnapshot(version, part, parts, durable):
                self.stage(worker, version, part, parts, durable=durable, **fields)
            case am.WriteSnapshot(version, folder, parts):
                files = {f"part{part}": FileSum(1, []) for part in parts}
                self.receive(node, am.SnapshotWritten(version, folder, files, **fields))
            case am.CheckHealth(checks, call):  # Each field is a failing check, with its problem.
                for check in checks:
                    self.receive(node, am.Checked(CheckResult(check, fields.get(check, "")), call))
            case am.OpenCopyPort():
                self.receive(node, am.CopyPortOpened(0 if fields else 4000, **fields))
            case am.FetchCopies(wanted, source):
                if "problem" not in fields:
                    held = self.nodes[node].parts.setdefault(wanted.version, {})
                    held |= dict.fromkeys(wanted.parts, wanted.total)
                self.receive(node, am.CopiesFetched(wanted.version, source, wanted.parts, **fields))
            case r.Scan(call):
                self.receive(node, _build(r.Scanned, call, **fields))
            case r.Validate(call):
                self.receive(node, r.Validated(call, **{"status": "validated"} | fields))
            case a.Stage(version):
                self.handle(a.StagingReady(version, f"staging/{next(self.serials)}", **fields))
            case a.Reserve(version, name):
                self.handle(a.StagingReady(version, f"checkpoints/{name}", **fields))
            case a.Commit(version, _, entry):
                if not fields:
                    self.catalog[entry.name] = entry
                self.handle(a.CommitFinished(version, **fields))
            case a.Remember(rewind):
                self.handle(a.RewindRecorded(rewind, **fields))
            case a.VerifyScriptCheckpoints():
                self.handle(a.ScriptCheckpointsVerified(request, **fields))

    # The way into the core, and what agents and workers remember of its commands.

    def select(self, who):
        workers = sorted(self.workers.values(), key=lambda worker: worker.name)
        names = who.split(",")
        chosen = [[w for w in workers if name in ("all", w.node, w.name)] for name in names]
        assert all(chosen), f"no such worker runs: {who}"
        return list(itertools.chain(*chosen))

    def state_of(self, worker, cause, whole=True, **fields):
        known = {"ranks": worker.world_size} | self.traits | fields
        if shards := known.pop("shards", None):
            replica = m.Replica(worker.rank, worker.rank % shards, shards)
            known = {"divided": True, "replica": replica} | known
        return _build(m.Quiesced, cause, worker.version if whole else None, **known)

    def stage(self, worker, version, part, parts, durable=False, **fields):
        self.nodes[worker.node].parts.setdefault(version, {})[part] = parts
        self.report(worker, m.SnapshotStaged(version, part, durable, **fields))

    def report(self, worker, message):
        self.receive(worker.node, am.FromWorker(worker.id, message))

    def receive(self, node, message):
        self.handle(a.Received(node, message))

    def handle(self, event, prefix=""):
        actions = self.job.handle(event, self.now)
        for action in actions:
            self.remember(action)
        heard = [x for x in actions if not isinstance(x, a.Send) or x.node in self.nodes]
        lines = lines_of(heard, self.names, self.shown, several_nodes=len(self.nodes) > 1)
        self.output += [prefix + line for line in lines]

    def remember(self, action):
        match action:
            case a.Send(node, am.Spawn(key, local_rank, rank)):
                worker = Worker(key, node, local_rank, rank)
                self.names[key] = worker.name
                if node in self.nodes:
                    taken = [other.name for other in self.workers.values()]
                    assert worker.name not in taken, "a worker starts before its predecessor exits"
                    self.workers[key] = worker
            case a.Send(node, _) if node not in self.nodes:
                pass
            case a.Send(node, am.ToWorker(key, command) | (am.StopWorker(key) as command)):
                self.tell(node, self.workers.get(key), command)
            case a.Send(node, (am.DumpStack(key) | am.Examine(key)) as command):
                self.tell(node, self.workers.get(key), command)
            case a.Send(node, am.FailoverState() as state):
                self.nodes[node].failover = state
            case a.Send(node, am.KeepSnapshot(version, fallback)):
                self.nodes[node].kept = [each for each in (fallback, version) if each]
            case a.Send(node, am.ReleaseSnapshot(version)):
                self.nodes[node].kept = [each for each in self.nodes[node].kept if each != version]
            case a.Send(node, command):
                self.requests.append((node, None, command))
            case a.Log(records.Sampled() as sample):
                self.sample = sample
            case a.Remember(Rewind(_, kept, abandoned=abandoned)):
                self.undone |= self.catalog
                self.catalog = {name: self.undone.pop(name) for name in kept if name in self.undone}
                self.abandoned.append(abandoned)
                self.requests.append((None, None, action))
            case a.Remember(decision):
                self.decisions.append(decision)
            case a.RecordHealth(Strike() as strike):
                self.strikes.append((self.now, strike))
            case a.RecordHealth(QuarantineEntry() as entry):
                self.quarantine[entry.id] = entry
            case a.RecordHealth(Readmission() as readmission):
                del self.quarantine[readmission.id]
            case a.RememberHangs(lessons):
                self.hang_lessons = lessons
            case a.Amend(entry):
                self.catalog[entry.name] = entry
            case a.Delete(entry) if self.catalog.get(entry.name) == entry:
                del self.catalog[entry.name]
            case a.Stage() | a.Reserve() | a.Commit() | a.VerifyScriptCheckpoints():
                self.requests.append((None, None, action))

    def tell(self, node, worker, command):
        if worker is None:
            return
        if isinstance(command, m.InitGroup | m.Restore):
            worker.group, worker.rank = (command.term, command.generation), command.rank
            worker.world_size, worker.step = command.world_size, getattr(command, "step", 0)
            worker.stepped, worker.quiesced = False, None
            self.requests = [request for request in self.requests if request[1] is not worker]
        elif isinstance(command, r.BarrierPassed):
            worker.passed = command
        self.requests.append((node, worker, command))


def _fields(words):
    fields = {}
    for word in words:
        path, has_value, text = word.partition("=")
        try:
            value = ast.literal_eval(text) if has_value else True
        except (ValueError, SyntaxError):
            value = text
        name, _, part = path.partition(".")
        fields[name] = fields.get(name, {}) | {part: value} if part else value
    return fields


def _build(cls, /, *arguments, **fields):
    """Makes a message, with nested values built from dictionaries."""
    types = {each.name: each.type for each in msgspec.structs.fields(cls)}
    nested = {k: msgspec.convert(v, types[k]) for k, v in fields.items() if isinstance(v, dict)}
    return cls(*arguments, **fields | nested)
