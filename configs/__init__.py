"""Run settings, benchmark settings and shipped plans; installed as `diffsamp_configs`."""
