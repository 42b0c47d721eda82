import pytest
from support import audit, picture, write
from writers import boxes_of, counts, found, kinds

from yoloforge.errors import DatasetError

CAT = ("cat", (10, 20, 50, 60))


def table(folder, text, size=(200, 100)):
    picture(folder / "a.png", size)
    write(folder / "labels.csv", text)
    return audit(folder)


@pytest.mark.parametrize(
    "text",
    [
        "filename,cell_type,xmin,xmax,ymin,ymax\na.png,cat,10,50,20,60",
        "y2,x2,y1,x1,class_id,class_name,image_id,path\n60,50,20,10,7,cat,3,C:\\me\\a.png",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\n"
        "cat,20,40,80,80,a.png,400,200",
        "image,label,x_center,y_center,width,height\na,cat,0.15,0.4,0.2,0.4",
        "file,shape_type,label,x0,y0,x1,y1,w,h\na.png,rectangle,cat,10,20,50,60,40,40",
        "image,label,x,y,w,h\na.png,cat,10,20,40,40",
        "file,class,xmin,ymin,xmax,ymax,width,height\na.png,cat,10,20,50,60,40,40",
        "file,class,X min (px),Y min (px),X max (px),Y max (px)\n a.png , cat ,1e1,20.0,50,60",
    ],
)
def test_columns_are_known_by_name(tmp_path, text):
    assert boxes_of(table(tmp_path, text)) == [CAT]


@pytest.mark.parametrize(
    ("cells", "box"),
    [
        ("10,5;20;1.234;60", (10.5, 20, 1234, 60)),
        ("10.5;20;1,234;60", (10.5, 20, 1234, 60)),
        ("10;20;1.234,5;60", (10, 20, 1234.5, 60)),
        ("10,125;20,000;123,400;60,000", (10.125, 20, 123.4, 60)),
    ],
)
def test_a_mark_is_read_by_the_tables_other_numbers(tmp_path, cells, box):
    result = table(tmp_path, f"file;class;x1;y1;x2;y2\na.png;cat;{cells}", (1300, 70))
    assert boxes_of(result) == [("cat", box)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file;class;x1;y1;x2;y2\na.png;cat;10;20;1.234;60", ":2: x2 is '1.234', which could be"),
        ("file,class,x1,y1,x2,y2\na.png,cat,10,5,20,50,60", ":2: has more cells than the header"),
        ("file,class,x1,y1,x2,y2\na.png,cat,10,,50,60", ":2: y1 is '', but must be a number"),
        ("file,class,x1,y1,x2,y2\na.png,cat,10,NaN,50,60", ":2: y1 is 'NaN'"),
        ("file,class,x1,y1,x2,y2\na.png,,10,20,50,60", ":2: a class has no name"),
        ("file,class,x1,y1,x2,y2\na.png,cat,1,2,5,6\n,cat,1,2,7,8", ":3: names no image"),
        ("file,class,x1,y1,x2,y2\na.png,cat,1,2,5,6\na.png,cat,.1,.2,.5,.6", "like fractions"),
        ("file,class,x1,y1,x2,y2,split\na.png,cat,1,2,5,6,fold 1", "the split is 'fold 1'"),
        ("file,class,x,y,w,h\na.png,cat,50,50,20,20", "corner or its centre"),
        ("file,class,label,x1,y1,x2,y2\na.png,cat,1,1,2,5,6", "could be in 'class' or 'label'"),
        ("file,beast,x1,y1,x2,y2\na.png,cat,1,2,5,6", "none of 'beast' is named as the class"),
        ("photo,class,x1,y1,x2,y2\na.png,cat,1,2,5,6", "no column that names the images"),
        ("file,class,x1,y1,x2,y2,x3,y3,x4,y4\na.png,cat,1,2,9,2,9,8,1,8", "has polygons"),
        ("file,file_type,animal,x1,y1,x2,y2\na.png,png,cat,1,2,5,6", "is named as the class"),
        ("a.png,1,2,5,6,cat", "if labels.csv holds them, give it a header"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, text, cause):
    with pytest.raises(DatasetError, match=cause):
        table(tmp_path, text)


def test_a_table_gives_splits_crowds_and_backgrounds_and_skips_other_rows(tmp_path):
    for name in "bcd":
        picture(tmp_path / f"{name}.png")
    header = "file,x1,y1,x2,y2,IsGroupOf,Split"
    rows = ["a.png,1,2,9,9,0,TRAIN", "b.png,1,2,9,9,1,valid", header, "c.png,,,,,,test", "Total,2"]
    result = table(tmp_path, "\n".join([header, *rows]))
    assert counts(result) == [(1, 1), (1, 1), (1, 0)] and result.splits["val"][0].labels[0].crowd
    assert kinds(result) == [
        "class_column",
        "missing_image",
        "unlabelled_split",
        "unlisted_image",
    ]
    assert found(result, "unlisted_image")[0].file == "d.png"
