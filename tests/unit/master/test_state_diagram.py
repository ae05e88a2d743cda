"""The manual's state diagram is generated from the transition table."""

from pathlib import Path

from zmr.master.task_state import TRANSITIONS, TaskStatus


def test_documented_state_diagram_matches_transition_table():
    manual_path = Path(__file__).parents[3] / "docs" / "failures.md"
    edges = [f"{source} --> {target}: {event}" for (source, event), target in TRANSITIONS.items()]
    diagram = "\n    ".join(["stateDiagram-v2", f"[*] --> {TaskStatus.IDLE}", *edges])

    assert f"```mermaid\n{diagram}\n```" in manual_path.read_text(), f"the manual should show:\n{diagram}"
