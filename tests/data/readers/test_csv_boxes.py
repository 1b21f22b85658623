import pytest

from tests.data.builders import BOX, ROW, get_boxes, get_problems, make_image, write_file


@pytest.mark.parametrize(
    "text",
    [
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.png,64,48,apple,8,6,24,30",
        "ImageID,LabelName,XMin,XMax,YMin,YMax\na,apple,0.125,0.375,0.125,0.625",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\n"
        "apple,8,6,16,24,a.png,64,48",
        "image,x1,y1,x2,y2,class_id,class_name\nC:\\x\\a.png,24,30,8,6,3,apple",
        "image,label,left,top,w,h,width,height\na.png,apple,8,6,16,24,64,48",
        "Boxes of 2026\n\nName;Label;X Center;Y Center;Width;Height\r\na.png;apple;16,0;18,0;16;24\r\n",
        'image_id,width,height,bbox,label\na,64,48,"[8.0, 6.0, 16.0, 24.0]",apple\n'
        'a,64,48,"[40, 6, 0, 2]",apple',
        "image\tclass\tx1\ty1\tx2\ty2\tx3\ty3\tx4\ty4\na.png\tapple\t8\t9\t20\t6\t24\t20\t9\t30",
        "images/a.png,8,6,24,30,apple\nimages/a.png,,,,,",
        "a.png,apple,8,6,24,30",
        "file,class,xmin,ymin,xmax,ymax\n,,px,px,px,px\na.png,apple,8.000,6.000,24.0,30.000",
    ],
)
def test_column_conventions_give_the_same_box(scan_labels, text):
    scan = scan_labels("labels.csv", text)
    assert (get_boxes(scan), scan.errors) == ([BOX], [])


def test_file_per_image_with_circles_and_class_indices(tmp_path, scan_labels):
    write_file(tmp_path / "classes.txt", "pear\napple\n")
    scan = scan_labels("annotations/a.csv", "#item,c-x,c-y,radius,label\n0,20,20,5,1\n")
    assert get_boxes(scan) == [("apple", 15, 15, 25, 25)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,x,y,w,h\na.png,0.5,0.5,0.2,0.2", "corner or its center"),
        ("file,x,y,w,h\na.png,56,20,16,10", "as corners, 1 boxes are out of bounds"),
        ('file,bbox\na.png,"[8, 6, 24, 30]"', "two corners, or a corner and a size"),
        ("file,x,y,w,h\na.png,20,20,10,10", "dataset.format=csv_corner"),
        ("file,xmin (%),ymin (%),xmax (%),ymax (%)\na.png,8,6,24,30", "must be in pixels"),
        ("file,class,xmin,ymin,xmax,ymax\na.png,apple,8,6,24,30\na.png,apple,,,,", "has no coordinates"),
        ("a.png,30,30,8,8,apple", "no header"),
        ("a.png,0,8,6,24,30", "no header"),
        ('file,xmin,ymin,xmax,ymax\na.png,8,6,"1,024",30', "thousands separator"),
        ("file;xmin;ymin;xmax;ymax\na.png;8,5;6;1.024;30", "thousands separator"),
        ("file,cx,cy,w,h,angle\na.png,30,20,8,6,1.2", "angle_deg or angle_rad"),
        ("file,class,label,xmin,ymin,xmax,ymax\na.png,apple,ripe,8,6,24,30", "one of class, label"),
        ("file,xmin,ymin,xmax,ymax\na.png,8,5,6,24,30", "more cells than the header"),
        ("file,xmin,xmin,ymin,xmax,ymax\na.png,8,5,6,24,30", "two columns are named"),
        ("xmin,ymin,xmax,ymax\n8,6,24,30", "no column has the image's name"),
    ],
)
def test_ambiguous_table_is_an_error(scan_labels, text, message):
    assert message in scan_labels("labels.csv", text).errors[0].message


@pytest.mark.parametrize(
    ("text", "label_format", "expected"),
    [
        ("file,x,y,width,height\na.png,0,20,10,10", "auto", (0, 20, 10, 30)),
        ("file,x,y,width,height\na.png,20,20,10,10", "csv_corner", (20, 20, 30, 30)),
        ("file,x,y,width,height\na.png,20,20,10,10", "csv_center", (15, 15, 25, 25)),
        ("file,x,y,w,h\na.png,0.5,0.5,0.25,0.25", "csv_center", (24, 18, 40, 30)),
        ('file,bbox\na.png,"[8, 6, 24, 30]"', "csv_corner", (8, 6, 32, 36)),
    ],
)
def test_origin_follows_an_edge_box_or_the_format(scan_labels, text, label_format, expected):
    scan = scan_labels("labels.csv", text, format=label_format)
    assert (get_boxes(scan), scan.errors) == ([("0", *expected)], [])


@pytest.mark.parametrize(("column", "error_kinds"), [("confidence", []), ("exposure", ["mixed_formats"])])
def test_table_with_more_images_does_not_replace_other_labels(tmp_path, scan_labels, column, error_kinds):
    write_file(tmp_path / "a.txt", ROW)
    write_file(tmp_path / "b.png", make_image("b"))
    scan = scan_labels("boxes.csv", f"file,x1,y1,x2,y2,{column}\na.png,1,2,9,9,0.9\nb.png,1,2,9,9,0.3")
    assert (scan.format, [error.kind for error in scan.errors]) == ("yolo", error_kinds)


@pytest.mark.parametrize(
    ("name", "text"),
    [("tags.csv", "file,x,y,width,height\na.png,1,2,3,4"), ("sizes.csv", "file,width,height\na.png,64,48")],
)
def test_table_of_tags_is_not_read_as_boxes(tmp_path, scan_labels, name, text):
    write_file(tmp_path / "a.txt", ROW)
    scan = scan_labels(name, text)
    assert (scan.format, get_problems(scan, "other_labels")) == ("yolo", [])
