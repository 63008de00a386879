"""Run every experiment of both papers in full, and make the tables and figures. Finished runs are skipped."""

from examples.paper import convnets, cubic, report, step_function, uci, universality
from examples.results_file import make_parser

args = make_parser(__doc__).parse_args()
common = ["--output", str(args.output), "--device", args.device]
for experiment in (cubic, universality, step_function, convnets, uci):
    experiment.main(common)
uci.main([*common, "--learners", "1", "2", "3", "4", "--methods", *report.ENSEMBLES])
uci.main([*common, "--wide-start", "--datasets", "yacht", "kin8nm", "--methods", "DEKL-I", "DEKL-O"])
report.main(common)
