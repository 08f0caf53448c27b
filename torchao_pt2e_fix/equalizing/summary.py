"""What `equalize` did and what it left, in sentences."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from torch.fx import Node

from ..sites import describe
from .streams import Stream, added_work


@dataclass
class Summary:
    joined: Counter[str] = field(default_factory=Counter)
    rotated: list[str] = field(default_factory=list)  # a sentence for each stream
    left: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by obstacle
    scaled: int = 0
    centred: int = 0
    added_bytes: int = 0

    def note(self, stream: Stream, norm: Node) -> None:
        """Note a stream, before it is rotated."""
        if stream.obstacle:
            self.left[stream.obstacle].append(describe(norm))
            return
        norms = "one norm" if len(stream.norms) == 1 else f"{len(stream.norms)} norms"
        sentence = f"Rotated a stream of {stream.width} channels with {norms}"
        if borders := stream.borders:
            names = ", ".join(tensor.name for tensor, _ in borders)
            sentence += f". A linear at {names} adds {added_work(stream):.1%} to its layers' work"
        self.rotated.append(f"{sentence}.")

    def lines(self) -> list[str]:
        lines = []
        if self.joined:
            kinds = ", ".join(f"{count} × {kind}" for kind, count in self.joined.items())
            lines.append(f"Joined {kinds}.")
        lines += self.rotated
        if self.scaled:
            lines.append(f"Scaled the channels between {self.scaled} pairs of linears.")
        if self.centred:
            lines.append(f"Centred the keys of {self.centred} × attention.")
        if lines:
            lines.append(f"The weights' size changes by {self.added_bytes:+,} bytes.")
        else:
            lines.append("Nothing changed.")
        for obstacle, places in self.left.items():
            more = f" and {len(places) - 1} more" if places[1:] else ""
            lines.append(f"Left the stream at {places[0]}{more}, because {obstacle}.")
        if not self.rotated and not self.left:
            lines.append(
                "No stream was found, since no layer norm or RMS norm is in the main graph."
            )
        return lines
