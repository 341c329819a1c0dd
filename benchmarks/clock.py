"""Timing a training loop the same way for alignrl and its peers. It imports neither."""

import json
import time
from pathlib import Path
from statistics import fmean, median

HERE = Path(__file__).parent
TARGET_REWARD, WINDOW = 0.9, 5


def rows(name):
    return [json.loads(line) for line in (HERE / name).read_text().splitlines()]


def prompts(name):
    return [row["prompt"] for row in rows(name)]


class Clock:
    def start(self):
        self.marks, self.rows = [time.perf_counter()], []

    def lap(self, reward, kl, length):
        self.marks.append(time.perf_counter())
        self.rows.append({"reward": reward, "kl": kl, "length": length})

    def recent(self, name):
        return fmean(row[name] or 0 for row in self.rows[-WINDOW:])

    @property
    def reached(self):
        return len(self.rows) >= WINDOW and self.recent("reward") >= TARGET_REWARD

    def figures(self, workload):
        """`seconds` is what gets compared. An iteration's is the median of all but the first, which warms up."""
        laps = [end - start for start, end in zip(self.marks, self.marks[1:], strict=False)]
        if workload == "sentiment":
            return {"seconds": median(laps[1:])}
        if workload == "chat":  # completions differ in length, so scale each iteration to a mean of 50 tokens
            scaled = [lap * 50 / row["length"] for lap, row in zip(laps, self.rows, strict=True)]
            return {"seconds": median(scaled[1:]), "unscaled": median(laps[1:]), "length": self.recent("length")}
        if workload == "to-reward":
            progress = {"reached": self.reached, "iterations": len(laps), "kl": self.recent("kl")}
            return {"seconds": sum(laps), "iteration": median(laps[1:])} | progress
        return {"seconds": sum(laps)}
