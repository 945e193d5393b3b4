"""How the cells of raw.csv are read. An edit here makes the stage `clean` run again."""

YES = {"yes", "y", "1"}


def clean_row(row):
    return {
        "plan": row["plan"].strip().lower(),
        "months": "" if row["months"] == "-1" else row["months"],
        "fee": row["fee"].removeprefix("EUR "),
        "calls": row["calls"],
        "left": "yes" if row["left"].lower() in YES else "no",
    }
