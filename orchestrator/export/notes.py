"""What an export's checks found, for the terminal and the model card."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Note:
    text: str
    warning: bool = False
    is_private: bool = False
    """It may quote a path or the data, so it stays out of the model card."""

    def __str__(self) -> str:
        return f"Warning: {self.text}" if self.warning else self.text
