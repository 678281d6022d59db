"""From optimised IR to a schedule: terms, stages, fused groups and parallel nests."""
