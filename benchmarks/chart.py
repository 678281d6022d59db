"""The speed-ups as a bar chart on a logarithmic axis, in SVG."""

import math
from html import escape

_LEFT, _WIDTH, _ROW = 130, 480, 22


def draw(ratios, title):
    low, high = -1, max(2, math.ceil(math.log2(max(ratios.values()))))

    def x(ratio):
        return round(_LEFT + _WIDTH * (max(math.log2(ratio), low) - low) / (high - low), 1)

    bottom = 36 + _ROW * len(ratios)
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="20" font-weight="bold">{escape(title)}</text>',
    ]
    for power in range(low, high + 1):
        at, colour = x(2**power), "#333" if power == 0 else "#ddd"
        parts.append(f'<line x1="{at}" x2="{at}" y1="32" y2="{bottom}" stroke="{colour}"/>')
        parts.append(f'<text x="{at}" y="{bottom + 16}" text-anchor="middle">{2**power:g}&#215;</text>')
    for number, (name, ratio) in enumerate(sorted(ratios.items(), key=lambda item: -item[1])):
        y, (start, end) = 36 + _ROW * number, sorted((x(1), x(ratio)))
        parts.append(f'<text x="{_LEFT - 8}" y="{y + 13}" text-anchor="end">{escape(name)}</text>')
        parts.append(f'<rect x="{start}" y="{y}" width="{end - start:.1f}" height="16" fill="#2b6cb0"/>')
        parts.append(f'<text x="{end + 5}" y="{y + 13}">{ratio:.2f}</text>')
    size = f'width="{_LEFT + _WIDTH + 60}" height="{bottom + 26}"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">', *parts, "</svg>\n"]
    )
