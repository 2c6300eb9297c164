"""`-m`: many jobs, each a process and a run folder of its own. A sweep's state is its folder, so it resumes too.

What to run: `definition`, `jobs`, `grid`, `search`. Where: `local`, `cluster`. The loop: `conductor`.
"""

from koja.sweeps.conductor import first_request, sweep

__all__ = ["first_request", "sweep"]
