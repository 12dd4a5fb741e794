// The box editor: renders an image's regions, and supports adding, moving, resizing and deleting them at any zoom.
// A box is [left, top, right, bottom] as fractions of the image size, independent of the display size.

const MAX_ZOOM = 32;
const ZOOM_STEP = 1.6;
const MIN_DRAG_PX = 4; // a shorter drag is a click
const PADDING_PX = 8; // around the image, so that handles at its edge stay reachable
const KEY_STEP = 0.01; // fraction of the image size at zoom 1
const SMALL_BOX_PX = 44; // a smaller box has its handles outside, so that its interior stays draggable
const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const clampNumber = (number, low = 0, high = 1) => Math.min(high, Math.max(low, number));
const normalizeCorners = ([a, b, c, d]) => [Math.min(a, c), Math.min(b, d), Math.max(a, c), Math.max(b, d)];
const getDistance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);
const getMidpoint = (a, b) => [(a[0] + b[0]) / 2, (a[1] + b[1]) / 2];

/** Return `box` translated by (dx, dy), clamped to the image bounds. */
function translateBox(box, dx, dy) {
  const shift = [clampNumber(dx, -box[0], 1 - box[2]), clampNumber(dy, -box[1], 1 - box[3])];
  return box.map((edge, index) => edge + shift[index % 2]);
}

function positionElement(node, [left, top, right, bottom]) {
  node.style.inset = [top, 1 - right, 1 - bottom, left].map((fraction) => `${fraction * 100}%`).join(" ");
}

class Editor {
  /** `callbacks`: onAdd(region), onChange(region, box), onRemove(region), onSelect(region), onPick([x, y]). Each must re-render. */
  constructor(element, callbacks) {
    this.element = element;
    this.callbacks = callbacks;
    this.viewport = element.querySelector(".viewport");
    this.stage = element.querySelector(".stage");
    this.layer = element.querySelector(".regions");
    this.size = [1, 1]; // image size in pixels
    this.zoom = 1;
    this.centre = [0.5, 0.5]; // image point at the centre of the viewport
    this.focusPoint = null; // centre of button and key zooms; reset by panning
    this.nodes = new Map(); // region -> its element
    this.pointers = new Map(); // pointer ID -> [x, y] in client coordinates
    this.drag = null;
    this.isPanning = false;
    this.addListeners();
    new ResizeObserver(() => this.updateLayout()).observe(this.viewport);
  }

  // Rendering.

  setImageSize(size) {
    this.size = size;
    this.drag = null;
    this.viewport.style.setProperty("--aspect-ratio", size[0] / size[1]);
    this.setZoom(1);
  }

  /** Dim the area outside `visibleBox`, which the model's processor crops away. */
  shadeMargin(visibleBox) {
    positionElement(this.element.querySelector(".shade div"), visibleBox);
  }

  /** Render `items`: { region, box, colour, name, isActive, preview }, where `preview` is a promise of a mask's data URL. */
  renderRegions(items) {
    for (const [region, node] of this.nodes) {
      if (items.some((item) => item.region === region)) continue;
      node.remove();
      this.nodes.delete(region);
    }
    items.forEach(({ region, box, colour, name, isActive, preview }, index) => {
      const node = this.nodes.get(region) ?? this.createNode(region);
      const kind = region.box ? "box" : "mask";
      node.style.setProperty("--colour", colour);
      node.classList.toggle("active", isActive);
      node.classList.toggle("pending-mask", !region.box && !preview);
      node.ariaLabel = `${kind} ${index + 1}`;
      node.querySelector("button").ariaLabel = `Delete ${kind} ${index + 1}`;
      node.querySelector(".tag span").textContent = name;
      preview?.then((url) => url && node.style.setProperty("--mask", `url("${url}")`));
      if (this.drag?.region !== region) positionElement(node, box);
    });
    this.updateHandles();
  }

  createNode(region) {
    const node = this.element.querySelector("template").content.firstElementChild.cloneNode(true);
    node.classList.add(region.box ? "box" : "mask");
    this.nodes.set(region, node);
    return this.layer.appendChild(node);
  }

  findRegion(node) {
    return [...this.nodes].find(([, regionNode]) => regionNode.contains(node))?.[0];
  }

  updateHandles() {
    const top = this.viewport.getBoundingClientRect().top;
    for (const node of this.nodes.values()) {
      const rect = node.getBoundingClientRect();
      node.classList.toggle("small", Math.min(rect.width, rect.height) < SMALL_BOX_PX);
      node.classList.toggle("at-top", rect.top - top < SMALL_BOX_PX);
    }
  }

  // Zoom.

  /** Size and position the image for the current `zoom` and `centre`. */
  updateLayout() {
    const viewportSize = [this.viewport.clientWidth, this.viewport.clientHeight];
    const contentSize = viewportSize.map((side) => side - 2 * PADDING_PX);
    const scale = this.zoom * Math.min(contentSize[0] / this.size[0], contentSize[1] / this.size[1]);
    if (scale <= 0) return; // the tab is hidden
    const displaySize = this.size.map((side) => side * scale);
    const margins = displaySize.map((side, axis) => Math.min(0.5, contentSize[axis] / 2 / side));
    this.centre = this.centre.map((fraction, axis) => clampNumber(fraction, margins[axis], 1 - margins[axis]));
    const corner = displaySize.map((side, axis) => viewportSize[axis] / 2 - this.centre[axis] * side);
    Object.assign(this.stage.style, {
      left: `${corner[0]}px`,
      top: `${corner[1]}px`,
      width: `${displaySize[0]}px`,
      height: `${displaySize[1]}px`,
    });
    this.element.classList.toggle("zoomed", this.zoom > 1);
    this.element.querySelector(".level").textContent = `${Number(this.zoom.toFixed(1))}×`;
    this.updateHandles();
  }

  /** Set the zoom, keeping the image point under `anchor` (client coordinates) fixed. */
  setZoom(zoom, anchor = null) {
    const anchorPoint = anchor && this.toImagePoint(anchor);
    this.zoom = clampNumber(zoom, 1, MAX_ZOOM);
    if (this.zoom === 1) this.setPanning(false);
    this.updateLayout();
    if (anchor) this.panToPoint(anchorPoint, anchor);
  }

  /** Multiply the zoom by `factor`, centred on the most recent box. */
  scaleZoom(factor) {
    const box = [...this.nodes.keys()].findLast((region) => region.box)?.box;
    if (box && this.zoom === 1) this.focusPoint = getMidpoint(box.slice(0, 2), box.slice(2));
    if (this.focusPoint) this.centre = [...this.focusPoint];
    this.setZoom(this.zoom * factor);
    if (this.zoom === 1) this.focusPoint = null;
  }

  /** Pan so that the image point `fraction` is at `point` (client coordinates). */
  panToPoint(fraction, point) {
    const currentPoint = this.toImagePoint(point);
    this.centre = this.centre.map((centre, axis) => centre + fraction[axis] - currentPoint[axis]);
    this.focusPoint = null;
    this.updateLayout();
  }

  toImagePoint([x, y]) {
    const rect = this.stage.getBoundingClientRect();
    return [(x - rect.left) / rect.width, (y - rect.top) / rect.height];
  }

  setPanning(isPanning) {
    this.isPanning = isPanning;
    this.element.classList.toggle("panning", isPanning);
    this.element.querySelector("[data-tool=pan]").ariaPressed = isPanning;
  }

  // Pointer events. One pointer draws, moves or resizes; two pinch and pan.

  handlePointerDown(event) {
    if (event.target.closest("button") || event.button === 2) return;
    event.preventDefault();
    const point = [event.clientX, event.clientY];
    this.pointers.set(event.pointerId, point);
    this.viewport.setPointerCapture(event.pointerId);
    if (this.pointers.size > 1) return this.startPinch();

    const origin = this.toImagePoint(point);
    const region = event.shiftKey ? undefined : this.findRegion(event.target); // Shift draws inside any box
    if (region) this.callbacks.onSelect(region);
    if (this.isPanning || event.button === 1) {
      this.drag = { kind: "pan", origin };
    } else if (region?.box) {
      const edges = event.target.dataset.edges;
      this.drag = { kind: "edit", point, origin, region, node: this.nodes.get(region), start: region.box, edges };
    } else {
      const node = this.layer.appendChild(document.createElement("div"));
      node.className = "draft-box";
      this.drag = { kind: "draw", point, origin, region, node, start: [...origin, ...origin], edges: "23" };
    }
    (this.nodes.get(region) ?? this.viewport).focus({ preventScroll: true });
  }

  startPinch() {
    this.cancelDrag();
    const [a, b] = this.pointers.values();
    this.drag = { kind: "pinch", origin: this.toImagePoint(getMidpoint(a, b)), zoomPerPixel: this.zoom / (getDistance(a, b) || 1) };
  }

  handlePointerMove(event) {
    if (!this.drag || !this.pointers.has(event.pointerId)) return;
    const point = [event.clientX, event.clientY];
    const drag = this.drag;
    this.pointers.set(event.pointerId, point);
    if (drag.kind === "pinch") {
      const [a, b] = this.pointers.values();
      this.setZoom(drag.zoomPerPixel * getDistance(a, b));
      this.panToPoint(drag.origin, getMidpoint(a, b));
    } else if (drag.kind === "pan") {
      this.panToPoint(drag.origin, point);
    } else if (drag.box || getDistance(point, drag.point) >= MIN_DRAG_PX) {
      const shift = this.toImagePoint(point).map((fraction, axis) => fraction - drag.origin[axis]);
      const resizeEdge = (edge, index) => clampNumber(drag.edges.includes(index) ? edge + shift[index % 2] : edge);
      drag.box = drag.edges ? normalizeCorners(drag.start.map(resizeEdge)) : translateBox(drag.start, ...shift);
      positionElement(drag.node, drag.box);
    }
  }

  handlePointerUp(event) {
    const drag = this.drag;
    this.pointers.delete(event.pointerId);
    this.cancelDrag();
    if (event.type === "pointercancel" || !drag?.node) return;
    if (!drag.box) {
      const isInsideImage = drag.origin.every((fraction) => fraction >= 0 && fraction <= 1);
      if (drag.kind === "draw" && isInsideImage && !drag.region) this.callbacks.onPick(drag.origin);
      return;
    }
    const [left, top, right, bottom] = drag.box;
    if (Math.min((right - left) * this.size[0], (bottom - top) * this.size[1]) < 1) return; // smaller than one pixel
    if (drag.kind === "draw") this.addBox(drag.box);
    else this.callbacks.onChange(drag.region, drag.box);
  }

  cancelDrag() {
    if (this.drag?.kind === "draw") this.drag.node.remove();
    if (this.drag?.kind === "edit") positionElement(this.drag.node, this.drag.start);
    this.drag = null;
  }

  addBox(box) {
    const region = { box };
    this.callbacks.onAdd(region);
    this.nodes.get(region)?.focus({ preventScroll: true });
  }

  removeRegion(region) {
    this.callbacks.onRemove(region);
    this.viewport.focus({ preventScroll: true });
  }

  // Keyboard and wheel events.

  handleKeyDown(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const region = this.findRegion(event.target);
    const step = KEY_STEP / this.zoom;
    const arrow = ARROW_DIRECTIONS[event.key]?.map((sign) => sign * step);
    const box = region?.box;
    if (event.key === "Enter") {
      const halfSize = 0.15 / this.zoom;
      this.addBox([-halfSize, halfSize].flatMap((offset) => this.centre.map((fraction) => clampNumber(fraction + offset))));
    } else if (["+", "="].includes(event.key)) {
      this.scaleZoom(ZOOM_STEP);
    } else if (event.key === "-") {
      this.scaleZoom(1 / ZOOM_STEP);
    } else if (region && ["Delete", "Backspace"].includes(event.key)) {
      this.removeRegion(region);
    } else if (box && arrow && event.shiftKey) {
      const corner = arrow.map((shift, axis) => clampNumber(box[axis + 2] + shift, box[axis] + step));
      this.callbacks.onChange(region, [box[0], box[1], ...corner]);
    } else if (box && arrow) {
      this.callbacks.onChange(region, translateBox(box, ...arrow));
    } else if (arrow && this.zoom > 1) {
      this.centre = this.centre.map((fraction, axis) => fraction + arrow[axis] * 10);
      this.updateLayout();
    } else {
      return;
    }
    event.preventDefault();
  }

  /** Zoom with Ctrl (which a touchpad pinch sets); otherwise pan if zoomed, or let the page scroll. */
  handleWheel(event) {
    const point = [event.clientX, event.clientY];
    if (event.ctrlKey || event.metaKey) this.setZoom(this.zoom * Math.exp(-clampNumber(event.deltaY, -40, 40) / 100), point);
    else if (this.zoom > 1) this.panToPoint(this.toImagePoint([point[0] + event.deltaX, point[1] + event.deltaY]), point);
    else return;
    event.preventDefault();
  }

  addListeners() {
    this.viewport.addEventListener("pointerdown", (event) => this.handlePointerDown(event));
    this.viewport.addEventListener("pointermove", (event) => this.handlePointerMove(event));
    this.viewport.addEventListener("pointerup", (event) => this.handlePointerUp(event));
    this.viewport.addEventListener("pointercancel", (event) => this.handlePointerUp(event));
    this.viewport.addEventListener("keydown", (event) => this.handleKeyDown(event));
    this.viewport.addEventListener("wheel", (event) => this.handleWheel(event), { passive: false });
    const tools = {
      "zoom-in": () => this.scaleZoom(ZOOM_STEP),
      "zoom-out": () => this.scaleZoom(1 / ZOOM_STEP),
      fit: () => this.scaleZoom(0),
      pan: () => this.setPanning(!this.isPanning),
      delete: (button) => this.removeRegion(this.findRegion(button)),
    };
    this.element.addEventListener("click", (event) => {
      const button = event.target.closest("[data-tool]");
      if (button) tools[button.dataset.tool](button);
    });
  }
}
