"""From a problem to a checked plan: candidates, the search, replanning, validation and diagnosis."""
