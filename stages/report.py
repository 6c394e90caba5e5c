"""Write the one-page report."""

from castscan.params import Params
from castscan.paths import REPORTS_DIRECTORY
from castscan.stage import run_stage


def main(params: Params) -> None:
    from castscan.report.data import load_report_data
    from castscan.report.page import write_report
    from castscan.report.summary import describe_test_result

    report_data = load_report_data()
    write_report(report_data, params.evaluate, REPORTS_DIRECTORY / "index.html")
    print(
        f"{describe_test_result(report_data.release.test_rates)}\n"
        f"Open {REPORTS_DIRECTORY / 'index.html'} for the full report."
    )


if __name__ == "__main__":
    run_stage(main)
