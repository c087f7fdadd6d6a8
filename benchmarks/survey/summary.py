"""The survey's results as Markdown."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from .verdicts import NO_ORACLE, NOT_BUILT, WORKS, WORST_FIRST, Record

UNCHECKED = "†"


def counts(results: dict[str, Record]) -> str:
    found = Counter(result["verdict"] for result in results.values())
    return ", ".join(f"{verdict}: {found[verdict]}" for verdict in WORST_FIRST)


def markdown(results: dict[str, Record], release: str) -> str:
    lines = [f"Of {len(results)} pipelines in diffusers {release}, {counts(results)}."]
    by_verdict: dict[str, dict[str, Record]] = defaultdict(dict)
    for name, result in results.items():
        unchecked = result["verdict"] == WORKS and _lacks_convergence(result)
        by_verdict[result["verdict"]][name.replace("Pipeline", "") + UNCHECKED * unchecked] = result
    if working := by_verdict.pop(WORKS, None):
        lines += _table("Family", "Works", ((each["family"], name) for name, each in working.items()))
        lines += [
            "",
            f"{UNCHECKED} With random weights, stock has no converged result to compare long runs with.",
        ]
    unbuilt = by_verdict.pop(NOT_BUILT, None)
    for verdict, group in sorted(by_verdict.items()):
        reasons = ((each["reason"].split("; supported are")[0], name) for name, each in group.items())
        lines += _table("Reason", verdict.capitalize(), reasons)
    if unbuilt:
        lines += ["", f"Not surveyed, for want of a scheduler or a tiny model: {', '.join(unbuilt)}."]
    return "\n".join(lines) + "\n"


def _lacks_convergence(result: Record) -> bool:
    return all(
        each["verdict"] == NO_ORACLE for each in result["checks"] if each.get("check") == "convergence"
    )


def _table(key_title: str, names_title: str, entries: Iterable[tuple[str, str]]) -> list[str]:
    rows = defaultdict(list)
    for key, name in entries:
        rows[" ".join(key.split()).replace("|", "\\|")].append(name)
    body = [f"| {key} | {', '.join(names)} |" for key, names in sorted(rows.items())]
    return ["", f"| {key_title} | {names_title} |", "|---|---|", *body]
