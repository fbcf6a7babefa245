"""Sending a file's requests at the times that it gives."""

from msgspec.structs import replace

from loadchaos.data.profile import Load, Profile
from loadchaos.profile.convert import Conversion
from loadchaos.traffic.inputs.requests_file import Checked

_SHORTEST_SPAN_S = 0.001


def with_trace_timing(conversion: Conversion, profile: Profile, files: dict[str, Checked]) -> Load:
    """The load with the file's mean rate and its count. A trace gets that unless the profile sets a level."""
    load, workloads, warnings = profile.load, profile.workloads, conversion.mistakes.warnings
    file = files.get(workloads[0].file) if len(workloads) == 1 and profile.mode == "load" else None
    has_level = load.concurrency or load.rate or load.stages or ("load", "arrivals") in conversion.places
    if load.arrivals != "trace" and not (file and file.is_trace and file.span_s is not None and not has_level):
        for path in (path for path, each in files.items() if each.span_s is not None):
            warnings.append(
                f"{path}: its times are not used; for those, make it the one workload, with load.arrivals: trace"
            )
        if load.speed != 1:
            warnings.append("load.speed is not used; it applies only with load.arrivals: trace")
        return load
    if file is None or file.span_s is None or load.concurrency or load.stages:
        fix = "needs mode: load and one workload, whose file has a time in every entry, and no concurrency or stages"
        conversion.refuse(("load", "arrivals"), f"trace {fix}")
        return load
    rate = max(1, file.count - 1) / max(file.span_s, _SHORTEST_SPAN_S)
    if load.rate:
        conversion.refuse(("load", "rate"), "a trace has its own times; remove this key, or set load.speed")
    seconds = file.span_s / load.speed
    warnings.append(
        f"{workloads[0].file}: its {file.count:,} requests are sent at the times that it gives, over {seconds:,.1f} s"
    )
    requests = min(file.count, load.requests or file.count)
    return replace(load, arrivals="trace", rate=rate * load.speed, requests=requests)
