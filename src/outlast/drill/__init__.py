"""``outlast drill``: a job undisturbed and under faults, compared. Start at ``rehearsal``."""
