"""The benchmark behind `race`: a candidate against PyTorch, as time ratios.

Referee process: cli -> contest -> (runner, agreement) -> report. It loads no framework.
Worker processes: worker -> groups -> nets, all on the module that `framework` loads.
"""
