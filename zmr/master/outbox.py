"""The commands that the master's state machine returns, and the buffer that collects them."""

from msgspec import Struct

from zmr import logs
from zmr.master.stored_jobs import PersistJobState
from zmr.model.tasks import Assignment
from zmr.protocol.worker_messages import AssignTask, MasterMessage, RegionUpdate, ReleaseAttempt, ToWorker
from zmr.report import Report


class SendMessage(Struct, frozen=True):
    """Send `message` over the ROUTER socket."""

    message: ToWorker


class PublishUpdate(Struct, frozen=True):
    """Send `message` over the PUB socket, under the topic of a fetch group."""

    fetch_group_id: int
    message: ToWorker


class JobFinished(Struct, frozen=True):
    """Store the final report of a job, and then notify the clients that wait for it."""

    job_id: str
    report: Report


class InternalError(Struct, frozen=True):
    """The handling of a job raised `error`. As an event it aborts the job, and as a command it reports the abort."""

    job_id: str
    error: Exception


Command = SendMessage | PublishUpdate | PersistJobState | JobFinished | InternalError | logs.LogEvent


class Outbox:
    """Collects the commands that result from one event."""

    def __init__(self, incarnation: str) -> None:
        self.incarnation = incarnation
        self._commands: list[Command] = []

    def add_command(self, command: Command) -> None:
        """Queue `command`."""
        self._commands.append(command)

    def pop_commands(self) -> list[Command]:
        """Remove and return all queued commands."""
        commands, self._commands = self._commands, []
        return commands

    def send_message(self, worker_id: str, message: MasterMessage) -> None:
        """Queue `message` for one worker."""
        self._commands.append(SendMessage(ToWorker(self.incarnation, worker_id, message)))

    def send_assignment(self, worker_id: str, assignment: Assignment) -> None:
        """Queue `assignment`, merged with the previous message if that is a `ReleaseAttempt` for the same worker."""
        newest_first = (command for command in reversed(self._commands) if not isinstance(command, logs.LogEvent))
        match previous := next(newest_first, None):
            case SendMessage(ToWorker(worker_id=recipient, body=ReleaseAttempt(released_id))) if recipient == worker_id:
                self._commands.remove(previous)
                self.send_message(worker_id, AssignTask(assignment, released_id))
            case _:
                self.send_message(worker_id, AssignTask(assignment))

    def publish_update(self, worker_id: str, update: RegionUpdate) -> None:
        """Queue `update` for the PUB socket."""
        self._commands.append(PublishUpdate(update.fetch_group_id, ToWorker(self.incarnation, worker_id, update)))

    def log_event(self, level: str, name: str, /, **fields: logs.FieldValue) -> None:
        """Queue a log event."""
        self._commands.append(logs.make_event(level, name, **fields))
