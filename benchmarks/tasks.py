"""Writes two tasks with a right answer, made from the E2E data set, for the specs in benchmarks/curves."""

import argparse
import csv
import json
import re
from pathlib import Path

_FIELDS = ("name", "eatType", "food", "area")


def _rows(path: Path) -> list[dict[str, str]]:
    """Return each description with its price range, and with some of its attributes as JSON."""
    rows = []
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            attributes = dict(re.findall(r"([\w ]+)\[([^\]]*)\]", row["mr"].replace("], ", "]")))
            extracted = {key: attributes[key] for key in _FIELDS if key in attributes}
            price = attributes.get("priceRange", "none")
            rows.append({"text": row["ref"], "price": price, "json": json.dumps(extracted, ensure_ascii=False)})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a CSV file of the E2E data set, with the columns mr and ref")
    parser.add_argument("out", type=Path, help="the JSON Lines file to write")
    arguments = parser.parse_args()
    lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in _rows(arguments.data))
    arguments.out.write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
