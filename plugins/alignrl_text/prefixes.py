"""The start that several texts, or several lists of token ids, have in common."""


def common_prefix[S: (str, list[int])](*sequences: S) -> S:
    # What the first and the last in sorted order share, all those between them share too.
    first, last = min(sequences), max(sequences)
    pairs = enumerate(zip(first, last, strict=False))
    return first[: next((at for at, (one, other) in pairs if one != other), None)]
