"""What a user can ask of a trace."""

from dataclasses import dataclass, field

from tensorsan._trace.patterns import Suppressions


@dataclass(frozen=True)
class TraceOptions:
    ignore: Suppressions = field(default_factory=Suppressions)
    sync: bool = False
    poison: bool = False
    eager: bool = False
    from_step: int = 0
    keep_going: bool = False
    is_block: bool = False
    """Whether the program goes on after the trace, and may then use the tensors that it leaves."""
