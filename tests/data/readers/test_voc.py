import pytest

from tests.data.builders import (
    BOX,
    ImageSpec,
    get_boxes,
    get_locations,
    get_problems,
    make_image,
    scan_directory,
    to_voc,
    write_file,
)

XML = to_voc(ImageSpec("a.png"))


@pytest.fixture
def scan_xml(tmp_path):
    def scan_xml(xml, **options):
        write_file(tmp_path / "a.png", make_image("a"))
        write_file(tmp_path / "a.xml", xml)
        return scan_directory(tmp_path, **options)

    return scan_xml


@pytest.mark.parametrize(
    "xml",
    [
        XML.replace("\n", "\r\n").encode("utf-8-sig"),
        XML.encode("utf-16"),
        '\n\n<?xml version="1.0" encoding="utf-16"?>' + XML,
        ('<?xml version="1.0" encoding="GBK"?>' + XML.replace("a.png", "D:\\果园\\b.png")).encode("gbk"),
        XML.replace("<annotation>", '<annotation xmlns="urn:x" verified="yes">'),
        XML.replace("<annotation>", '<annotation xsi:noNamespaceSchemaLocation="voc.xsd">'),
        XML.replace("apple", "ap<!-- a comment -->ple"),
        XML.replace("xmin", "XMin").replace(">8<", "> 8,0\n<"),
        XML.replace("apple", "<![CDATA[ apple ]]>"),
        XML.replace("<bndbox>", "<part><name>stem</name><bndbox><xmin>1</xmin></bndbox></part><bndbox>"),
        "<annotation><object><name>apple</name><polygon><x1>8</x1><y1>6</y1><x2>24</x2><y2>9</y2>"
        "<x3>9</x3><y3>30</y3></polygon></object></annotation>",
    ],
)
def test_encoding_and_markup_variants_produce_same_box(scan_xml, xml):
    scan = scan_xml(xml)
    assert (get_boxes(scan), scan.errors) == ([BOX], [])


@pytest.mark.parametrize(
    ("xml", "kind", "line"),
    [
        (XML.replace("<xmin>8</xmin>", ""), "bad_box", 4),
        (XML.replace("apple", ""), "bad_box", 4),
        ("\n" + XML.replace("</size>", "</sise>"), "bad_file", 4),
        (XML.removesuffix("</annotation>\n"), "bad_file", 5),
        ("Not Found", "bad_file", 1),
        ("", "bad_file", None),
    ],
)
def test_invalid_xml_is_reported_with_its_line(scan_xml, xml, kind, line):
    assert get_locations(scan_xml(xml), kind) == [("a.xml", line)]


def test_other_xml_among_label_files_is_an_error(tmp_path, scan_xml):
    write_file(tmp_path / "b.xml", XML)
    assert get_locations(scan_xml("<html></html>"), "bad_file") == [("a.xml", None)]


def test_difficult_objects_are_ignored_regions_by_default(scan_xml):
    xml = XML.replace("<bndbox>", "<difficult>1</difficult><bndbox>")
    assert scan_xml(xml).images[0].is_crowd.tolist() == [True]
    assert scan_xml(xml, difficult="use").images[0].is_crowd.tolist() == [False]


def test_class_spellings_are_merged_and_reported(scan_xml):
    scan = scan_xml(to_voc(ImageSpec("a.png", [BOX, ("apple", 1, 1, 5, 5), ("Apple", 2, 2, 7, 7)])))
    assert (scan.classes, len(get_problems(scan, "class_names"))) == (["apple"], 1)


def test_class_list_defines_order_and_rejects_unknown_names(scan_xml, tmp_path):
    write_file(tmp_path / "classes.txt", "pear\napple\n")
    scan = scan_xml(to_voc(ImageSpec("a.png", [BOX, ("aple", 1, 1, 5, 5)])))
    assert (scan.classes, get_locations(scan, "unknown_class")) == (["pear", "apple"], [("a.xml", 5)])


@pytest.mark.parametrize(
    ("source", "origin"),
    [("<database>The VOC2007 Database</database>", 1), ("<database>Unknown</database>", 0)],
    ids=["voc_challenge", "labelimg"],
)
def test_coordinates_are_used_as_written_for_either_pixel_origin(scan_xml, source, origin):
    box = ("apple", origin, origin, 64, 48)  # the whole image, in that tool's convention
    scan = scan_xml(to_voc(ImageSpec("a.png", [box])).replace("<size>", f"<source>{source}</source><size>"))
    assert (get_boxes(scan), scan.counts["boxes_mended"]) == ([box], 0)
