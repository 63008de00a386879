"""Move new tables from the results folders into the pages of results, each below the comment that has its name."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def publish(table: Path, docs: Path) -> None:
    marker = f"<!-- {table.name} -->\n\n"
    for page in docs.glob("*.md"):
        before, found, after = page.read_text(encoding="utf-8").partition(marker)
        if found:
            text = before + marker + table.read_text(encoding="utf-8") + re.sub(r"\A(\|.*\n)*", "", after)
            page.write_text(text, encoding="utf-8")
            table.unlink()
            return
    raise SystemExit(f"No page in {docs} has the line {marker.strip()}. Add it where the table belongs.")


if __name__ == "__main__":
    for path in sorted(ROOT.glob("examples/*/results/*.md")):
        publish(path, ROOT / "docs" / "results")
