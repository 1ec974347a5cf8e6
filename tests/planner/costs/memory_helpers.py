"""What test_memory.py shares with other test files."""

from support.rank_lookups import RankLookups, is_dense


def assert_true_memory(model, sharders, plan, report):
    for figures in report.as_dict()["ranks"]:
        lookups = RankLookups(model, plan, sharders, figures["rank"], "meta")
        real, hbm, host = lookups.measure_bytes(), figures["hbm"], figures["host"]
        # A replica's gradient and optimizer state are not the TBE's; the plan sets 12 bytes per weight aside for them.
        replicated = sum(tbe.weights.nbytes + 8 * tbe.weights.numel() for tbe in lookups.tbes if is_dense(tbe))
        assert (hbm["weights"], host["weights"]) == (real.hbm_weights, real.host_weights)
        assert (hbm["optimizer"] - replicated, host["optimizer"]) == (real.hbm_optimizer, real.host_optimizer)
        assert hbm["cache"] == real.cache + real.cache_bookkeeping
