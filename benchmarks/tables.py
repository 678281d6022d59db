"""Markdown tables, printed a row at a time."""


def table(title, header, rows):
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def ms(seconds):
    return "" if seconds is None else f"{seconds * 1e3:.3g}"
