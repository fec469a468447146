"""Auto-PGD (Croce and Hein 2020; in ℓ1, 2021): its losses, one run of it, and which runs are worth their cost."""
