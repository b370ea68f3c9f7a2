// The pictures of a tried decision: chosen, dropped or pasted, and held as data URIs.

const PICTURES_ITEM = "seatgate-pictures";
const PICTURE_TYPES = /^image\/(png|jpeg|gif|webp|bmp|tiff)$/;
const MAX_PICTURE_MIB = 20;

let pictures = []; // each is {name, uri}; the list is replaced, never changed

function showPictures() {
  const thumbnails = pictures.map(({ name, uri }, index) => {
    const image = el("img");
    image.src = uri;
    image.alt = name;
    const remove = action("drop-picture", index, "", "×");
    remove.ariaLabel = `Remove ${name}`;
    return el("div", "picture", image, remove);
  });
  show(byId("pictures"), ...thumbnails);
  showPictureField();
}

function showPictureField() {
  const hasMistake = byId("add-picture").ariaInvalid;
  byId("picture-field").hidden = !maxPictures() && !pictures.length && !hasMistake;
}

function pictureMistake(file) {
  if (!maxPictures()) return "The model in service reads no pictures.";
  if (!PICTURE_TYPES.test(file.type)) {
    return `${file.name} is no PNG, JPEG, GIF, WebP, BMP or TIFF picture.`;
  }
  if (file.size > MAX_PICTURE_MIB * 2 ** 20) {
    return `${file.name} is over ${MAX_PICTURE_MIB} MiB. Use a smaller copy.`;
  }
  if (pictures.length >= maxPictures()) {
    return `${file.name} was left out: the model reads at most ${maxPictures()}.`;
  }
  return null;
}

// Null if the file cannot be read.
function readAsUri(file) {
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.onloadend = () => resolve(reader.result);
    reader.readAsDataURL(file);
  });
}

async function addPictures(files) {
  const button = byId("add-picture");
  clearMistakes(byId("picture-field"));
  for (const file of files) {
    const mistake = pictureMistake(file);
    if (mistake) {
      markMistake(button, mistake);
      continue;
    }
    const key = savedKey();
    const uri = await readAsUri(file);
    if (key !== savedKey()) return; // it belongs to whoever had the last key
    if (uri) pictures = [...pictures, { name: file.name, uri }];
    else markMistake(button, `${file.name} cannot be read.`);
  }
  showPictures();
  byId("picture-field").scrollIntoView({ block: "nearest" });
}

function setUpPictures(onChange) {
  const add = (files) => addPictures([...files]).then(onChange);
  const chooser = byId("picture-file");
  const isDeciding = () => !byId("decide").hidden;
  byId("add-picture").onclick = () => chooser.click();
  chooser.onchange = () => {
    add(chooser.files);
    chooser.value = ""; // so that the same file can be chosen again
  };
  onAction("drop-picture", (index, event) => {
    if (isRepeatedClick(event)) return;
    pictures = pictures.toSpliced(Number(index), 1);
    clearMistakes(byId("picture-field"));
    showPictures();
    byId("add-picture").focus();
    onChange();
  });
  // On the whole document, since a browser leaves the page for a file that is dropped beside.
  document.ondragover = (event) => {
    if (!isDeciding() || !event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    byId("ask").classList.add("dropping");
  };
  document.ondragleave = () => byId("ask").classList.remove("dropping");
  document.ondrop = (event) => {
    byId("ask").classList.remove("dropping");
    if (!isDeciding() || !event.dataTransfer.files.length) return;
    event.preventDefault();
    add(event.dataTransfer.files);
  };
  document.addEventListener("paste", ({ clipboardData }) => {
    // Office programs offer a picture of the text beside the text.
    const isText = clipboardData.types.includes("text/plain");
    if (isDeciding() && !isText && clipboardData.files.length) add(clipboardData.files);
  });
}
