"""What test_logs.py shares with other test files."""

import numpy as np

from shardwright.planner.traffic.logs import LogReader
from shardwright.planner.traffic.tables import ProfiledTable

TABLES = [ProfiledTable("users", 5000, ("user",)), ProfiledTable("items", 5000, ("item_ids",))]


def read_log(*paths, **options):
    bags_by_feature = {"user": [], "item_ids": []}
    for features, _ in LogReader(paths, **options).read(TABLES):
        for name, bags in features.items():
            bags_by_feature[name] += [bag.tolist() for bag in np.split(bags.ids, np.cumsum(bags.lengths)[:-1])]
    return bags_by_feature["user"], bags_by_feature["item_ids"]


def write_log(directory, text, name="log.csv"):
    (directory / name).write_bytes(text.encode())
    return directory / name
