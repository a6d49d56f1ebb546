"""Every layout of a history, as providers publish it and as users save it."""

import gzip
import json
from datetime import UTC, datetime, timedelta

import pytest

import cumulon as cm
from cumulon.optimizer.markets.histories import read_history, read_market_file
from cumulon.optimizer.markets.summary import summarise
from tests.support.helpers import price_records, write_history

HOURS, PRICES = [0, 1.5, 300], [0.02, 0.03, 0.025]
RECORDS = price_records(HOURS, PRICES)
START = datetime(2016, 3, 1, tzinfo=UTC)
TIMES = [START + timedelta(hours=hours) for hours in HOURS]


def respell(change):
    return [{**record, **change(record)} for record in RECORDS]


def table(header, row, end="\n"):
    return end.join([*header, *map(row, TIMES, PRICES)]) + end


def comma(price):
    return str(price).replace(".", ",")


@pytest.fixture
def saved(tmp_path):
    def save(text, name="h.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("records", "encoding"),
    [
        (RECORDS, "utf-16"),
        (RECORDS, "utf-8-sig"),
        (RECORDS[::-1] + RECORDS, "utf-8"),
        ([{key.lower(): value for key, value in r.items()} for r in RECORDS], "utf-8"),
        (respell(lambda r: {"SpotPrice": float(r["SpotPrice"])}), "utf-8"),
        (respell(lambda r: {"Timestamp": r["Timestamp"].replace(".000Z", "+00:00")}), "utf-8"),
        (respell(lambda r: {"Timestamp": r["Timestamp"][:19].replace("T", " ")}), "utf-8"),
    ],
)
def test_ec2s_json_as_users_save_it(records, encoding, saved):
    content = json.dumps({"SpotPriceHistory": records, "NextToken": ""}).encode(encoding)
    for path in (saved(content, "h.json"), saved(gzip.compress(content), "h.JSON.gz")):
        history = read_history(path)
        assert (history.start, history.hours, history.prices) == (START, HOURS, PRICES)


@pytest.mark.parametrize(
    "text",
    [
        table(["Timestamp,SpotPrice"], lambda t, p: f"{t.isoformat()},{p}"),
        table(["\ufeffSPOT PRICE ($/h),time stamp"], lambda t, p: f'"${p}",{t:%F %T}', "\r\n"),
        table(
            ["Prices, March", "", "Date;Price"], lambda t, p: f"{t:%d.%m.%Y %H:%M};{comma(p)}\n;"
        ),
        table(["date,time,price"], lambda t, p: f'{t:%m/%d/%Y},{t:%I:%M %p},"{comma(p)}"'),
        table(["time\tprice\t"], lambda t, p: f"{t:%d/%m/%y %H:%M}\t{p}\t"),
        table([",timestamp,price"], lambda t, p: f"7,{t:%d %b %Y %H:%M} UTC,{p}"),
        table(["time,price"], lambda t, p: f"{t + timedelta(hours=2):%F %T} GMT+2,{p}"),
        table(["Date,Price"], lambda t, p: f"{t.timestamp() / 86400 + 25569},{p}"),
        table(["# exported"], lambda t, p: f"{t.timestamp() * 1000:.0f} {p}"),
        table(["Spot prices of 2016"], lambda t, p: f"{t:%F %T},{p}"),
        table([], lambda t, p: f"{t:%F %T}  {p}"),
        table([], lambda t, p: f"{comma(p)};{t.timestamp():.0f}"),
        table(
            [], lambda t, p: f"SPOTINSTANCEPRICE\t{p}\t{t:%FT%T}+0000\tc1.medium\tLinux\tus-east-1a"
        ),
    ],
)
def test_a_price_table_as_users_save_it(text, saved):
    history = read_history(saved(text))
    assert (history.start, history.prices) == (START, PRICES)
    assert history.hours == pytest.approx(HOURS)


@pytest.mark.parametrize(
    "text",
    [
        "2021-12-10, 15:00:00, 1\n2021-12-10, 13:00:00, 2\n2021-12-10, 14:00:00, 0\n",
        "hours,nodes\n0,2\n1,3\n1,0\n2,1\n",
        "3600000,remove,a\r\n0,add,a\r\n0,ADD,b\r\n7200000,add,c\r\n3600000,remove,b\r\n",
    ],
)
def test_counts_and_events_in_any_order(text, saved):
    history = read_history(saved(text))
    assert (history.hours, history.counts, history.prices) == ([0, 1, 2], [2, 0, 1], None)


def test_a_node_that_is_replaced_at_once_was_still_lost(saved):
    path = saved("0,add,a\n3600000,add,b\n3600000,remove,a\n7200000,add,c\n")
    assert read_history(path).counts == [1, 0, 1, 2]


def test_ticks_last_to_the_end_of_the_last_one(saved):
    ticks = {"metadata": {"gap_seconds": 1800}, "data": [4, 4, 1, 0], "prices": [1, 1, 2, 2]}
    facts = summarise(read_history(saved(json.dumps(ticks), "h.json")))
    assert (facts["kind"], facts["hours"], facts["records"]) == ("availability", 2, 4)
    assert (facts["availability"], facts["price_max"]) == (9 / 16, 2)


def test_lifetimes_are_pooled_unless_a_series_is_chosen(saved):
    path = saved("Zone,Minutes,Preempted\na,60,1.0\nb,30,FALSE\na,1 200.0,no\n")
    assert read_market_file(path).lifetimes.hours == [0.5, 1, 20]
    assert read_market_file(path, "A").lifetimes.reclaimed == [True, False]


def test_several_series_are_listed_and_one_can_be_chosen(tmp_path):
    path = write_history(tmp_path / "h.json", RECORDS + price_records([0, 1], [1, 2], "us-east-1b"))
    with pytest.raises(ValueError, match=r"no series matching 'eu-west-1a'.*1a.*us-east-1b"):
        read_history(path, "eu-west-1a")
    assert read_history(path, "US-EAST-1B, c1.medium,linux").prices == [1, 2]


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        ([], "no records"),
        ({}, "no SpotPriceHistory list"),
        (RECORDS[:1], "single record"),
        (price_records([0, 0.01], [1, 2]), "less than an hour"),
        ([*RECORDS, 7], "record 4: it has no Timestamp"),
        (respell(lambda r: {"SpotPrice": "-1"}), "record 1: .*negative"),
        (respell(lambda r: {"SpotPrice": "nan"}), "record 1: .*not a number"),
        (
            respell(lambda r: {"Timestamp": "01/02/2016"}),
            "record 1: .*01/02/2016.*day or the month",
        ),
    ],
)
def test_bad_json_is_refused_with_its_cause(records, cause, tmp_path):
    with pytest.raises(cm.CumulonError, match=rf"h\.json.*{cause}"):
        read_history(write_history(tmp_path / "h.json", records))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("\n,,\n", "is empty"),
        ("timestamp,price\n", "no records"),
        ("timestamp,price\n2016-03-01 00:00,0.02\n", "single record"),
        ("2016-03-01 00:00,0.02\n", "single record"),
        ("2016-03-01,0.02\n2016-03-02,-0.03\n", "line 2: the price '-0.03' is negative"),
        ("2016-03-01,0.02\n2016-03-02,\n2016-03-03,0.02\n", "line 2: the price '' is not a number"),
        ("time,price\nsoon,0.02\nlater,0.03\n", "line 2: the time 'soon' is not a date"),
        ("soon,0.02\nlater,0.03\n", "line 1: the time 'soon' is not a date"),
        ("time,price\n2016-03-01,0.1\n#REF!,9\n2016-03-03,0.1\n", "line 3: the time '#REF!'"),
        ("time,price\n10:00,0.02\n12:00,0.03\n", "line 2: the time '10:00' is not a date"),
        ("time,price\n2016-03-01 10:00 CST,0.02\n2016-03-02,0.03\n", "line 2: .*its zone"),
        ("time,price\n01/02/2016,0.02\n01/03/2016,0.03\n", "day or the month first"),
        ("time,price\n1,0.02\n9,0.03\n", "name their column 'hours'"),
        ("time,price\n2016-03-01,0,02\n2016-03-02,0,03\n", "line 2 has 3 cells"),
        ("time,price (€)\n2016-03-01,0.02\n2016-03-02,0.03\n", "US dollars"),
        ("time,price,Spot Price\n2016-03-01,0.1,0.02\n", "two columns for the price"),
        ("hours,price\n0,0.02\n0,0.03\n5,0.02\n5,0.03\n", "mixes several series without naming"),
        ("hours,zone,price\n0,a,0.2\n0,a,3\n5,a,0.2\n5,a,3\n", "mixes several series"),
        ("hours,tier,price\n0,a,0.2\n1,b,3\n5,a,0.2\n6,b,3\n", "2 series; choose one"),
        ("hours,price,currency\n0,0.2,eur\n5,0.2,eur\n", "is in EUR"),
        ("2024-01-01,900\n2024-01-02,1.200\n", "no header, and '1.200' may be a price or a count"),
        ("2024-01-01;1,200\n2024-01-02;0\n", "no header, and '1,200' may be a price or a count"),
        ('seconds,preempted\n"86,400",1\n50,0\n', "line 2: .*decimals or thousands"),
        ('seconds,count\n0,4\n"7,200",2\n9000,1\n', "line 3: in the time '7,200'"),
        ("hours;count\n0;4\n1,5;1.200\n", "line 3: in the count '1.200'"),
        ("seconds\tprice\n0\t0,02\n7.200\t0,03\n9000\t0,02\n", "line 3: in the time '7.200'"),
        ("#DIV/0!,add,a\n0,add,b\n9000000,add,c\n", "line 1: the time '#DIV/0!'"),
        ("2016-03-01,\n2016-03-02,0.1\n2016-03-03,0.2\n", "line 1: the price '' is not"),
        ("n/a,add,a\n0,add,b\n9000000,add,c\n", "line 1: the time 'n/a'"),
        ("0,add,a\n9000000,remove,a\n9000001,remove,b\n", "removes more nodes"),
        ("time,price\n2016-03-01,0.02\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(text, cause, saved):
    with pytest.raises(cm.CumulonError, match=rf"h\.csv.*{cause}"):
        read_history(saved(text))


@pytest.mark.parametrize(
    "text",
    [
        "hours,count\n0,4\n1.125,2\n3,1\n",
        "hours;price\n0;0.02\n1.125;0.03\n3;0.02\n",
        "hours;price\n0;0,02\n1,125;0,03\n3;0,02\n",
        "hours;count\n0;4\n1,125;2\n3,0;1\n",
    ],
)
def test_three_decimals_are_read_where_the_table_shows_its_mark(text, saved):
    assert read_history(saved(text)).hours == [0, 1.125, 3]


@pytest.mark.parametrize(
    ("file", "series", "kind", "hours"),
    [
        ("prices/c1.medium_us-east-1a_2016.json", None, "price", 1420),
        ("prices/g2.8xlarge_us-east-1b_2016.json.gz", None, "price", 1440),
        ("prices/m2.xlarge_2015.txt", None, "price", 2170),
        ("prices/c1.medium_eu-west-1_2011.txt", "eu-west-1b", "price", 2140),
        ("prices/c1.medium_us-east-1_2009-2011.csv", None, "price", 10_250),
        ("prices/16-types_eu-west-3a_2020.csv", "c5.18xlarge,Linux/UNIX", "price", 1480),
        ("availability/aws_p3.2xlarge_us-west-2a_16node.json", None, "availability", 395),
        ("availability/aws_r5.16xlarge_us-east-1c_1node.json", None, "availability", 152),
        ("availability/aws_p3_32node_events.csv", None, "availability", 11.4),
        ("availability/gcp_v100_us-east1-c_80node.txt", None, "availability", 24.2),
        ("availability/spot-advisor-data.json", "us-east-1,linux,c7i.large", "availability", 0),
    ],
)
def test_the_real_files(file, series, kind, hours, shared):
    facts = summarise(read_market_file(shared / file, series).evidence)
    assert (facts["kind"], facts["hours"]) == (kind, pytest.approx(hours, rel=0.02))


def test_the_real_files_with_several_series(shared):
    with pytest.raises(cm.CumulonError, match="64 series of 4 products; choose one with --series"):
        read_history(shared / "prices/16-types_eu-west-3a_2020.csv")
    with pytest.raises(cm.CumulonError, match="mixes several series"):
        read_history(shared / "prices/t3.micro_3-regions_2025-2026.csv", "us-east-1")
    lifetimes = read_market_file(
        shared / "availability/gcp_preemptible_lifetimes_2019.csv"
    ).lifetimes
    assert (len(lifetimes.hours), sum(lifetimes.reclaimed)) == (1442, 717)
