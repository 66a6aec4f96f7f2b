import pytest


def rows(table):
    frame = table.frame.astype(object)
    return [list(frame), *frame.where(frame.notna(), None).to_numpy().tolist()]


CLEAN = [["name", "size", "count"], ["ant", 1.5, 3], ["bee", 2.25, 4], ["cat", 30.5, 5]]
BODY = "ant,1.5,3\nbee,2.25,4\ncat,30.5,5\n"
CSV = f"name,size,count\n{BODY}"


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (CSV.replace("\n", "\r") + "\r\r\x1a", None),
        (CSV.replace(",", ";").replace(".", ","), None),
        (CSV.replace(",", " | "), None),
        (CSV.replace(",", "   "), None),
        ("sep=^\n" + CSV.replace(",", "^"), None),
        ("# " + CSV, None),
        (CSV.replace("ant", "'ant'"), None),
        (CSV.replace("ant,", '"ant"  , '), None),
        ("name,size,count\n" + BODY.replace("\n", ",\n"), None),
        (f"name,size,count,\n{BODY}", "1 empty column"),
        (CSV.replace("\n", ",,\n") + ",,,,\n,,,,\n", "2 empty rows, the first at line 5"),
        ("".join(f",{line}\n" for line in CSV.split()), "1 empty column"),
        ("Animals\n\n" + CSV, "1 line above the table, from 'Animals'"),
        ("Animals, 2024\n" + CSV, "1 line above"),
        ("Animals, by size, in May, 2024\n" + CSV, "1 line above"),
        ("Animals,,\nExported:,2024-05-01,\n,,\n" + CSV, "2 lines above"),
        ("Site,Zoo,North\nBy,Al,Bo\n\n" + CSV, "2 lines above"),
        ("# about\n# " + CSV.replace(",", " "), "1 line above"),
        (",measures,\n" + CSV, "1 line above"),
        ("# a, b, c\n# more\n" + CSV, "2 lines above"),
        (f"```csv\n{CSV}```\n", "1 comment, at line 6"),
        (CSV.replace("bee", "\n  \nbee"), "2 empty rows, the first at line 3"),
        (CSV.replace("bee", "\ufeffname,size,count\nbee"), "1 repeated header, at line 3"),
        (CSV.replace("ant", ",cm,legs\nant"), "line 2, which has units"),
        (CSV.replace("ant", "----,----,-----\nant"), "line 2, which has units or a rule"),
        (CSV + "Total,34.25,12\n", "1 footer row, at line 5"),
        (CSV + "\nSource: the zoo\n", "1 footer row, at line 6"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_file_as_people_save_it_is_the_clean_table(read, content, note):
    table = read(content)
    assert rows(table) == CLEAN
    assert note in " ".join(table.notes) if note else not table.notes


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1,2\n3,4\n", [["0", "1"], [1, 2], [3, 4]]),
        ("1,5;2,5\n3,5;4,5\n", [["0", "1"], [1.5, 2.5], [3.5, 4.5]]),
        ("y,n\nn,y\ny,y\n", [["0", "1"], ["y", "n"], ["n", "y"], ["y", "y"]]),
        ("5,,\n1,2,3\n4,5,6\n", [["0", "1", "2"], [5, None, None], [1, 2, 3], [4, 5, 6]]),
        ("a,,\nb,2,3\nc,5,6\n", [["0", "1", "2"], ["a", None, None], ["b", 2, 3], ["c", 5, 6]]),
        ("1,,3\n4,,6\n", [["0", "1", "2"], [1, None, 3], [4, None, 6]]),
        ("0,1\n0.5,2\n1.5,3\n", [["0", "1"], [0.5, 2], [1.5, 3]]),
        ("land,2019,2020\nx,1,2\ny,3,4\n", [["land", "2019", "2020"], ["x", 1, 2], ["y", 3, 4]]),
        ("who,where\nAl,Rome\nBo,Oslo\n", [["who", "where"], ["Al", "Rome"], ["Bo", "Oslo"]]),
        (",a\n0,5\n1,6\n", [["0", "a"], [0, 5], [1, 6]]),
        ('"a" "b"\n"x" 1 2\n"y" 3 4\n', [["0", "a", "b"], ["x", 1, 2], ["y", 3, 4]]),
        ("a,a,b\n1,2,3\n", [["a", "a.1", "b"], [1, 2, 3]]),
        ("# of legs,b\n1,2\n", [["# of legs", "b"], [1, 2]]),
        ("price\n1,5\n2,25\n", [["price"], [1.5], [2.25]]),
        ("full name\nAl Bo\nCy Do\n", [["full name"], ["Al Bo"], ["Cy Do"]]),
        ("when\n2024-01-02 10:00 x\n", [["when"], ["2024-01-02 10:00 x"]]),
        ("a,tags\n1,x|y|z\n2,u|v|w\n", [["a", "tags"], [1, "x|y|z"], [2, "u|v|w"]]),
        ("a\tb\nx, y\t1\nu, v\t2\n", [["a", "b"], ["x, y", 1], ["u, v", 2]]),
        ('a,b\n"say \\"hi\\", go",1\n', [["a", "b"], ['say "hi", go', 1]]),
        ('a,b\n"C:\\",1\n5" nail,2\n', [["a", "b"], ["C:\\", 1], ['5" nail', 2]]),
        ('a,b\n"x\r\n\r\ny",1\n', [["a", "b"], ["x\r\n\r\ny", 1]]),
        ("a,b\n#fff,1\n#000,2\n", [["a", "b"], ["#fff", 1], ["#000", 2]]),
        ("a,b\nTotal,1\nPart,2\nTotal,3\n", [["a", "b"], ["Total", 1], ["Part", 2], ["Total", 3]]),
        ("a,b\nx,n/a\ny,1\nz,2\n", [["a", "b"], ["x", None], ["y", 1], ["z", 2]]),
        ("label,b\n=1+1,1\n<b>x</b>,2\n", [["label", "b"], ["=1+1", 1], ["<b>x</b>", 2]]),
    ],
    ids=lambda value: repr(value)[:40] if isinstance(value, str) else "",
)
def test_headers_separators_and_quotes_are_found(read, content, expected):
    assert rows(read(content)) == expected


def test_options_overrule_the_content(read):
    assert rows(read("1,2\n3,4\n", header=True)) == [["1", "2"], [3, 4]]
    assert rows(read("a,b\nc,d\n", header=False)) == [["0", "1"], ["a", "b"], ["c", "d"]]
    assert rows(read("a:b\n1,5:2\n", separator=":")) == [["a", "b"], [1.5, 2]]
    assert rows(read("a,b\tc\nx,y\t1\n", format="tsv")) == [["a,b", "c"], ["x,y", 1]]
    assert rows(read("a\nä\n".encode("cp850"), encoding="cp850")) == [["a"], ["ä"]]


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        *(
            (name, "Müller 東京")
            for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
        ),
        ("cp1252", "José Müller à Besançon"),
        ("cp1252", "5 €"),
        ("cp1251", "Москва является столицей России и крупнейшим городом"),
        ("cp932", "東京は日本の首都であり、とても大きな都市です"),
        ("gb18030", "北京是中华人民共和国的首都，也是一个很大的城市"),  # noqa: RUF001
    ],
)
def test_encodings(read, encoding, words):
    table = read(f"place,n\n{words},1\nRome,2\n".encode(encoding))
    assert rows(table) == [["place", "n"], [words, 1], ["Rome", 2]]
    assert ("--encoding" in " ".join(table.notes)) != encoding.startswith("utf")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV + "dog,1\n", "Line 5 of .* has 2 cells, but the header has 3.*--separator"),
        (CSV + "dog\n", "Line 5 of .* has 1 cell"),
        (CSV.replace("ant", '"a\nn\nt"').replace("cat", "c,at"), "Line 6 of .* has 4 cells"),
        (CSV.replace("ant,", ""), "Line 2 of .* has 2 cells"),
        ("a,b,c\n1,2\n3,4\n5,6\n", "Line 2 of .* has 2 cells"),
        ("a,b,c\n1,2\n1,2,3,4\n", "Line 2 of .* has 2 cells"),
        ("1,2\n1,2,3\n4,5,6\n7,8,9\n", "Line 2 of .* has 3 cells, but line 1 has 2"),
        (CSV.replace("bee", '"bee'), "Line 3 of .* opens a quote"),
        ('a\tb\n1\t"x\n2\ty\n3\t"z\n', "Line 2 of .* opens a quote"),
        (CSV + 'dog,1,"2', "Line 5 of .* opens a quote"),
        (CSV * 9 + "\0", "Line 37 of .* zero byte"),
        ("a\né\nü\nö\nä\n".encode() + b"\xff\n", "Line 6 of .* not utf-8.*--encoding"),
        ("a;b\n1,234;x\n", "'1,234'.*--decimal"),
        ("a,b\n01/02/2024,x\n", "'01/02/2024'.*--day-first or --month-first"),
        ("a,b\n", "no rows of data.*--no-header"),
        ("\n \n,,\n", "is empty"),
        ("", "is empty"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_what_is_wrong_or_in_doubt_is_named(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


@pytest.mark.parametrize(
    "option",
    [{"separator": ";;"}, {"encoding": "hex"}, {"decimal": ";"}, {"format": "xls"}, {"header": 0}],
)
def test_a_bad_option_is_named(read, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}.* must be"):
        read(CSV, **option)
