"""From what the user gave (hostfiles, a scheduler's job, flags, a policy) to typed options."""
